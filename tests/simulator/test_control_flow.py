import pytest
import torch

from poros_py.errors import PorosError
from poros_py.network.binding import trt


def counted_loop(rig, trips):
    loop = rig.network.add_loop()
    loop.add_trip_limit(trips, trt.TripLimit.COUNT)
    return loop


def last_value(loop, recurrence):
    return loop.add_loop_output(recurrence.get_output(0), trt.LoopOutput.LAST_VALUE).get_output(0)


def branch(rig, condition, x, then, otherwise):
    conditional = rig.network.add_if_conditional()
    conditional.set_condition(condition)
    inside = conditional.add_input(x).get_output(0)
    return conditional.add_output(then(inside), otherwise(inside)).get_output(0)


def test_counted_loop(rig):
    x, decay = rig.random(2, 4), rig.input([0.5])
    fed, trips = rig.input(x), rig.constant(4)
    loop = counted_loop(rig, trips)
    forward, backward = (loop.add_iterator(fed, 1, flag).get_output(0) for flag in (False, True))
    state = loop.add_recurrence(rig.input(torch.zeros(2)))
    updated = rig.binary("SUM", rig.binary("PROD", state.get_output(0), decay), forward)
    state.set_input(1, updated)
    expected = x @ torch.tensor([[0.5 ** (j - i) * (j >= i) for j in range(4)] for i in range(4)])
    rig.expect("last", last_value(loop, state), expected[:, -1])
    for name, value, kind, axis, wanted in [
        ("scan", updated, trt.LoopOutput.CONCATENATE, 1, expected),
        ("reversed scan", updated, trt.LoopOutput.REVERSE, 0, expected.T.flip(0)),
        ("reversed iterator", backward, trt.LoopOutput.CONCATENATE, 1, x.flip(1)),
    ]:
        output = loop.add_loop_output(value, kind, axis)
        output.set_input(1, trips)
        rig.expect(name, output.get_output(0), wanted)
    rig.check()


def test_while_loop(rig):
    for start, expected in [(3.0, 192.0), (500.0, 500.0)]:
        loop = rig.network.add_loop()
        state = loop.add_recurrence(rig.input(start))
        value = state.get_output(0)
        loop.add_trip_limit(rig.binary("LESS", value, rig.constant(100.0)), trt.TripLimit.WHILE)
        state.set_input(1, rig.binary("SUM", value, value))
        rig.expect(f"from {start}", last_value(loop, state), expected)
    rig.check()


def test_nested_loops(rig):
    outer, inner = counted_loop(rig, rig.constant(2)), counted_loop(rig, rig.constant(3))
    state = outer.add_recurrence(rig.input([1.0]))
    total = inner.add_recurrence(rig.input([5.0]))
    total.set_input(1, rig.binary("SUM", total.get_output(0), state.get_output(0)))
    state.set_input(1, last_value(inner, total))
    rig.expect("result", last_value(outer, state), [5 + 3 * (5 + 3 * 1.0)])
    rig.check()


def test_conditional(rig):
    x, offset = rig.input([2.0, 3]), rig.input([10.0])
    for taken, expected in {True: [4.0, 9], False: [12.0, 13]}.items():
        result = branch(
            rig,
            rig.input(taken),
            x,
            lambda inside: rig.binary("PROD", inside, inside),
            lambda inside: rig.binary("SUM", inside, offset),
        )
        rig.expect(str(taken), result, expected)
    rig.check()


def test_only_the_taken_branch_runs(rig):
    result = branch(
        rig, rig.input(False), rig.input([0]), lambda x: rig.binary("DIV", x, x), lambda x: x
    )
    assert rig.simulate(result)[0].tolist() == [0]
    with pytest.raises(PorosError, match="division by zero"):
        rig.simulation()([torch.tensor(True), torch.tensor([0])])


def test_iterating_past_the_end_is_refused(rig):
    loop = counted_loop(rig, rig.input(3))
    state = loop.add_recurrence(rig.input(0.0))
    state.set_input(1, loop.add_iterator(rig.input([1.0, 2], dynamic=[0])).get_output(0))
    with pytest.raises(PorosError, match="past the end of an axis of 2"):
        rig.simulate(last_value(loop, state))
