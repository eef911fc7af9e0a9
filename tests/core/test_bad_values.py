"""Values that PyTorch refuses: they never reach another element, and `checks=True` raises."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import poros_py as poros

SIZE = 4
TABLE = torch.arange(1.0, 13).view(3, SIZE)
WIDE = [2**32 + 1, -(2**32) + 1, 2**62, -(2**63), 2**63 - 1]
"""Cut to 32 bits, or multiplied by a stride, each of these is a valid index."""
NEVER_VALID = [SIZE, SIZE + 1, 2 * SIZE, -SIZE - 1, -2 * SIZE, *WIDE]
FIRST = torch.tensor([0])


def ones(x, *shape):
    return x.new_ones(shape)


# Each takes the table and one index along its last axis.
READS_FROM_END = {
    "index": lambda x, i: x[:, i],
    "index, second of two": lambda x, i: x[i * 0 + 1, i],
    "index, first of two": lambda x, i: x.T[i, i * 0 + 1],
    "index, apart": lambda x, i: x.view(3, 1, SIZE)[i * 0 + 1, :, i],
    "index of bools": lambda x, i: (x > 0)[:, i],
    "index of integers": lambda x, i: x.long()[:, i],
    "take": lambda x, i: x[1].take(i),
}
WRITES_FROM_END = {
    "index_put": lambda x, i: x.index_put((i * 0 + 1, i), -ones(x, 1)),
    "index_put, first of two": lambda x, i: x.T.index_put((i, i * 0 + 1), -ones(x, 1)).T,
    "index_put, adding": lambda x, i: x.index_put((i * 0 + 1, i), ones(x, 1), accumulate=True),
    "index_fill": lambda x, i: x.index_fill(1, i, -1),
    "put": lambda x, i: torch.stack([x[0], x[1].put(i, -ones(x, 1)), x[2]]),
}
READS = {
    "embedding": lambda x, i: F.embedding(i, x.T),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x.T, mode="sum"),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i.expand(3, 1)),
    "take_along_dim": lambda x, i: x[1].take_along_dim(i),
    "one_hot": lambda x, i: F.one_hot(i, SIZE),
    "nll_loss": lambda x, i: F.nll_loss(x[:1], i, x[0], reduction="none"),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:1], i, 2, 3.0, x[0]),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:1], i, reduction="sum"),
}
WRITES = {
    "scatter": lambda x, i: x.scatter(1, i[None], -1.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], -x, "amin"),
    "index_add": lambda x, i: x.index_add(1, i, ones(x, 3, 1)),
    "index_copy": lambda x, i: x.index_copy(1, i, -ones(x, 3, 1)),
    "index_reduce": lambda x, i: x.index_reduce(1, i, -ones(x, 3, 1), "prod"),
    "max_unpool": lambda x, i: x + F.max_unpool1d(x[:1, :1], i[None], SIZE),
}
OPS = READS_FROM_END | WRITES_FROM_END | READS | WRITES


def bad_indices(name):
    return NEVER_VALID if name in READS_FROM_END | WRITES_FROM_END else [-1, -SIZE, *NEVER_VALID]


def every_op(x, indices):
    return {name: op(x, indices[row]) for row, (name, op) in enumerate(OPS.items())}


def indices_with(name, index):
    return torch.tensor([[index if each == name else 2] for each in OPS])


@functools.cache
def compiled(checks):
    return poros.compile(every_op, (TABLE, indices_with("", 0)), fallback=False, checks=checks)


def test_a_read_out_of_range_gives_zero_and_a_write_is_dropped():
    for index in [-1, -SIZE, *NEVER_VALID]:
        results = compiled(checks=False)(TABLE, torch.full((len(OPS), 1), index))
        for name, op in OPS.items():
            if index not in bad_indices(name):
                expected = op(TABLE, torch.tensor([index]))
            elif name in WRITES | WRITES_FROM_END:
                expected = TABLE
            else:
                expected = torch.zeros_like(op(TABLE, FIRST))
            assert_close(results[name], expected, msg=f"{name} at {index}: {results[name]}")


@pytest.mark.parametrize("name", OPS)
def test_checks_raise_just_where_pytorch_does(name):
    fast, line = compiled(checks=True), OPS[name].__code__.co_firstlineno
    for index in (-1, SIZE - 1, SIZE, -SIZE - 1, WIDE[0]):
        indices = indices_with(name, index)
        if index not in bad_indices(name):
            assert_close(fast(TABLE, indices)[name], OPS[name](TABLE, torch.tensor([index])))
            continue
        with pytest.raises((IndexError, RuntimeError)):
            OPS[name](TABLE, torch.tensor([index]))
        with pytest.raises(poros.PorosError, match=rf" {index} is out of range.*\.py:{line}: "):
            fast(TABLE, indices)


def test_checks_run_in_the_one_engine():
    assert [len(compiled(checks).report.engines) for checks in (False, True)] == [1, 1]


def t(*values):
    return torch.tensor(values)


def assigned(x, mask):
    x = x.clone()
    x[:, mask] = x[:, :2] * 2
    return x


# The op on the table and a value, a value that is valid, and those that are not, with the message.
OTHERS = {
    "floor_divide": (lambda x, v: x.long() // v, t(2), [t(0)], "divided by zero"),
    "div": (lambda x, v: x.int().div(v, rounding_mode="trunc"), t(2), [t(0)], "divided by zero"),
    "remainder": (lambda x, v: 7 % v, t(2, 3), [t(2, 0)], "divided by zero"),
    "fmod": (lambda x, v: x.long().fmod(v), t(2).int(), [t(0).int()], "divided by zero"),
    "mask": (assigned, t(1, 0, 0, 1) > 0, [t(1, 0, 0, 0) > 0, t(1, 1, 1, 0) > 0], "for 2 values"),
    "masked_scatter": (
        lambda x, v: x.masked_scatter(v, x[0]),
        t(0, 1, 0, 0) > 0,
        [t(0, 1, 1, 0) > 0],
        "picks 6 places, and there are only 4",
    ),
    "offsets": (
        lambda x, v: F.embedding_bag(x[0, :3].long() - 1, x, v, mode="sum"),
        t(0, 1, 3),
        [t(1, 1, 2), t(0, 1, 4), t(0, 2, 1)],
        "offset",
    ),
    "ignore_index": (
        lambda x, v: F.cross_entropy(x, v),
        t(0, -100, 3),
        [t(0, -100, 4), t(-99, 1, 1)],
        "class .* out of range",
    ),
    "a number": (lambda x, v: x[v] * 2, t(1)[0], [t(3)[0], t(-4)[0]], "out of range"),
    "probabilities": (
        lambda x, v: F.binary_cross_entropy(v, x[0, :2] / 4),
        t(0.2, 0.9),
        [t(0.2, 1.5), t(-0.1, 0.5), t(0.2, torch.nan)],
        "not between 0 and 1",
    ),
    "sorter": (
        lambda x, v: torch.searchsorted(x[0], x[0] + 0.5, sorter=v),
        t(0, 1, 2, 3),
        [t(0, 1, 2, 4)],
        "index 4",
    ),
    "repeats": (
        lambda x, v: x.repeat_interleave(v, 0, output_size=4),
        t(1, 0, 3),
        [t(1, 1, 3), t(2, -1, 3)],
        "repeats",
    ),
}


def test_checks_raise_for_the_other_values_that_pytorch_refuses():
    def model(x, values):
        return {name: OTHERS[name][0](x, value) for name, value in values.items()}

    valid = {name: value for name, (_, value, _, _) in OTHERS.items()}
    if torch.__version__ < "2.12":
        del valid["a number"]  # It cannot export an index that is a 0-d tensor.
    fast = poros.compile(model, (TABLE, valid), fallback=False, checks=True, verify=False)
    assert_close(fast(TABLE, valid), model(TABLE, valid))
    for name in valid:
        _, _, invalid, message = OTHERS[name]
        for value in invalid:
            with pytest.raises(poros.PorosError, match=f"{message}.*test_bad_values.py"):
                fast(TABLE, valid | {name: value})


class Histogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, counts, bins):
        self.calls += 1
        counts += 1
        return counts[bins] * self.calls


def test_a_failed_check_writes_nothing_and_a_saved_file_keeps_it(tmp_path):
    counts = poros.Input(min=(2,), opt=(3,), max=(8,))
    poros.compile(Histogram(), (counts, t(1, 0).int()), checks=True).save(tmp_path / "a.poros")
    fast, counts = poros.load(tmp_path / "a.poros"), torch.zeros(5)
    with pytest.raises(IndexError, match=r"index 5 is out of range \(-5 to 4\).*counts\[bins\]"):
        fast(counts, t(0, 5).int())
    assert not counts.any()
    assert fast(counts, t(-5, 4).int()).tolist() == [1, 1]


def test_checks_come_before_a_fallback_can_trip_on_the_gpu():
    words = nn.Embedding(5, 2)
    fast = poros.compile(words, (t(1, 2),), torch_ops=["aten.embedding"], checks=True)
    with pytest.raises(poros.PorosError, match="index 5 is out of range"):
        fast(t(1, 5))
    assert_close(fast(t(4, 0)), words(t(4, 0)).detach())


def test_only_the_branch_that_is_taken_is_checked():
    def model(x, i):
        if bool(i[0] < 8):
            return x[i] * 2
        return x[:1] * 3

    x = torch.randn(4)
    fast = poros.compile(torch.jit.script(model), (x, t(1)), checks=True)
    assert_close(fast(x, t(9)), x[:1] * 3)
    with pytest.raises(poros.PorosError, match=r"index 6 .*x\[i\] \* 2"):
        fast(x, t(6))


@pytest.mark.slow
def test_many_indices_into_a_long_axis_of_dynamic_size():
    """Past a size, a scatter is a binary search with TensorRT's own scatter layer."""

    def model(x, i):
        return x.index_copy(0, i, -torch.ones_like(i).float()), x[i]

    x, index = torch.arange(1.0, 3001), torch.arange(2000)
    fast = poros.compile(model, (poros.Input(min=(2000,), max=(4000,)), index), fallback=False)
    index[:7] = t(3000, -3001, *WIDE)
    assert_close(fast(x, index), (model(x, index[7:])[0], F.pad(x[index[7:]], (7, 0))))
