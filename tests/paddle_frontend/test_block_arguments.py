"""The guard against a use after free in Paddle's own loops."""

import pytest
import torch

import poros_py as poros
from poros_py.testing.paddle import PaddleCase, is_replaying, record

pytestmark = pytest.mark.skipif(is_replaying(), reason="needs Paddle itself")


def arguments_outlive_the_addition_of_more(paddle):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", [2])
        body = paddle.static.nn.control_flow.build_while_op(x.sum() > 0, [x, x + 1]).body()
        held = body.args()
        addresses = [argument.hash() for argument in held]
        for _ in range(8):
            body.add_arg(x.type())
        return [argument.hash() for argument in held] == addresses


def test_a_case_is_built_under_the_guard():
    seen = []

    def build(paddle, x):
        seen.append(arguments_outlive_the_addition_of_more(paddle))
        return x + 1

    record(PaddleCase("guarded", build, (torch.ones(2),)))
    assert seen == [True]


def test_a_layer_is_saved_under_the_guard(monkeypatch):
    import paddle

    seen, save, own = [], paddle.jit.save, paddle.pir.Block.args

    def watched(*args, **kwargs):
        seen.append(arguments_outlive_the_addition_of_more(paddle))
        save(*args, **kwargs)

    monkeypatch.setattr(paddle.jit, "save", watched)
    poros.compile(paddle.nn.Tanh(), (torch.ones(2),))
    assert seen == [True] and paddle.pir.Block.args is own
