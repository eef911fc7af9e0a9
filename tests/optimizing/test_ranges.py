"""The ranges that parts are compiled for. Nothing is built here."""

import pytest
import torch
from torch import nn

from poros_py import Input
from poros_py.graph.torch_private import pytree
from poros_py.optimizing.calls import Call, Flat, Kind
from poros_py.optimizing.ranges import inputs_to_try


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@torch.no_grad()
def ranges(model, *calls, given=None):
    """The first choice, as text for each argument."""
    model = model if isinstance(model, nn.Module) else Function(model)
    kind = Kind(nn.Module(), Call(calls[0], {}), is_step=False)
    for args in calls:
        kind.add(Flat(Call(args, {})))
    return list(map(text, pytree.tree_leaves(inputs_to_try("", model, kind, given or {})[0].args)))


def text(leaf):
    if not isinstance(leaf, Input):
        return " ".join(map(str, getattr(leaf, "shape", [leaf])))
    ends = [leaf.values[::2]] if leaf.values else zip(leaf.min, leaf.max, strict=True)
    return " ".join(str(low) if low == high else f"{low}..{high}" for low, high in ends)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.long)


def test_a_length_stops_at_the_table_of_positions():
    table = nn.Embedding(40, 2)
    assert ranges(lambda x: table(torch.arange(x.shape[1])), (ids(1, 8),)) == ["1..4 2..38"]


def test_a_length_that_equals_a_width_by_chance():
    layer = nn.Linear(8, 2)
    found = ranges(lambda x, mask: layer(x) * mask[..., None], (torch.ones(3, 8, 8), ids(3, 8)))
    assert found == ["1..6 2..128 8", "1..6 2..128"]


def test_spare_room_takes_no_further_turn_of_a_loop():
    layer, x = nn.Linear(2, 2), torch.ones(1, 8, 2)

    def in_chunks(x):
        return torch.cat([layer(chunk) for chunk in x.split(50, 1)], 1)

    assert ranges(in_chunks, (x,)) == ["1..4 2..38 2"]
    assert ranges(in_chunks, (x,), given={"length": (2, 200)}) == ["1..4 2..200 2"]


def test_a_length_after_the_channels():
    assert ranges(nn.Conv1d(3, 2, 9), (torch.ones(1, 3, 100),)) == ["1..4 3 51..200"]


def test_sizes_that_differ_by_a_constant_move_together():
    calls = [(torch.ones(1, n, 2), ids(1, n + 1), n) for n in (4, 5, 6)]
    found = ranges(lambda past, mask, at: past * mask[:, 1:, None], *calls)
    assert found == ["1..4 2..128 2", "1..4 3..129", "2..128"]


def test_two_sequences_have_their_own_lengths():
    def attend(x, memory):
        return (x @ memory.mT) @ memory

    calls = [(torch.ones(1, n, 2), torch.ones(1, n + 1, 2)) for n in (4, 7)]
    assert ranges(attend, *calls) == ranges(attend, calls[0]) == ["1..4 2..128 2"] * 2


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ([(64, 64)], "1..4 3 64 64"),
        ([(64, 128)], "1..4 3 32..160 32..160"),
        ([(20, 20), (40, 40)], "1..4 3 12..52 12..52"),
    ],
)
def test_the_sides_of_images(shapes, expected):
    assert ranges(nn.Conv2d(3, 1, 3), *((torch.ones(1, 3, *x),) for x in shapes)) == [expected]


def test_ranges_can_be_given():
    call = torch.ones(2, 5, 3), ids(2, 5)

    def model(x, mask):
        return x.sum(-1) * mask

    given = {"batch": (2, 2), "length": (1, 999)}
    assert ranges(model, call, given=given) == ["2 1..999 3", "2 1..999"]
    given = {"x": Input(min=(1, 4, 1), max=(64, 6, 9))}
    assert ranges(model, call, given=given) == ["1..64 4..6 1..9", "1..64 4..6"]
