"""The guard that keeps Paddle's own loops from failing this suite at random."""


def test_the_arguments_of_a_loop_outlive_the_addition_of_more(paddle):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [2])
        body = paddle.static.nn.control_flow.build_while_op(x.sum() > 0, [x, x + 1]).body()
        held = body.args()
        addresses = [argument.hash() for argument in held]
        for _ in range(8):
            body.add_arg(x.type())
        assert [argument.hash() for argument in held] == addresses
