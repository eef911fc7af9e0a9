"""Ops after a size that depends on data run in engines, and in PyTorch outside their range."""

import io

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.testing import assert_close
from torchvision.ops import batched_nms

import poros_py as poros
from poros_py.lowering import data_sizes
from poros_py.runtime.engine import Engine
from poros_py.saving.programs import decoded_program, encoded_program
from poros_py.testing import check

torch.manual_seed(0)
HEAD = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4)).requires_grad_(False)
BATCH = poros.Input(min=(2, 6, 4), max=(4, 6, 4))


def with_picked(count, batch=3):
    """An input in which so many rows start with a positive number."""
    x = torch.randn(batch * 6, 4, generator=torch.Generator().manual_seed(count))
    x[:, 0] = -x[:, 0].abs()
    x[torch.randperm(len(x))[:count], 0] *= -1
    return x.view(batch, 6, 4)


def picked(x):
    return x[x[..., 0] > 0]


def left_in_torch(compiled):
    return {str(each.op).split(".")[1] for each in compiled.report.fallbacks}


@pytest.fixture
def matmuls(monkeypatch):
    """A list that gains an entry whenever an engine with a linear layer runs."""
    calls, call = [], Engine.__call__

    def counted(engine, *arguments):
        calls.extend([engine] * any("linear" in op for op in engine.spec.ops))
        return call(engine, *arguments)

    monkeypatch.setattr(Engine, "__call__", counted)
    return calls


@pytest.fixture(scope="module")
def head():
    return poros.compile(lambda x: HEAD(picked(x)), (BATCH,))


def test_an_engine_serves_every_count_but_none(head, matmuls):
    assert left_in_torch(head) == {"index"}
    head.save(file := io.BytesIO())
    for compiled in (head, poros.load(io.BytesIO(file.getvalue()))):
        for count in (0, 1, 2, 7, 24):
            x = with_picked(count, 4)
            matmuls.clear()
            assert_close(compiled(x), HEAD(picked(x)))
            assert len(matmuls) == (count > 0)


def test_the_program_can_be_saved(head):
    program, tensors = head._executables[0].program, {}

    def name_of(weight):
        tensors[name := str(len(tensors))] = weight.value
        return name

    data = encoded_program((program, []), name_of)
    again, _ = decoded_program(data, program.overrides, lambda name, _: tensors[name])
    assert [(x.op, x.kwargs) for x in again.block.steps] == [
        (x.op, x.kwargs) for x in program.block.steps
    ]
    assert not list(program.block.weights())


@pytest.mark.slow
def test_inspect_names_the_bounded_call():
    def model(x):
        return HEAD(picked(x))

    text = str(poros.inspect(model, (with_picked(5),)))
    assert "poros.bounded" in text and "<function" not in text


def suppressed(x):
    rows = picked(x)
    boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:].abs() + 1], 1)
    return HEAD(boxes[torchvision.ops.nms(boxes, rows[:, 0], 0.3)[:5]])


def averaged(x):
    rows = HEAD(picked(x))
    return rows.view(rows.shape[0], 2, 2).sum(0) / (rows.shape[0] + 1), rows.shape[0] * 2


def put_back(x):
    y, mask = x.clone(), x[..., 0] > 0
    y[mask] = HEAD(x[mask])
    return y.cumsum(1)


def experts(x):
    rows = x.flatten(0, 1)
    y = torch.zeros_like(rows)
    for mask in (rows[:, 0] > 0, rows[:, 0] <= 0):
        (at,) = torch.where(mask)
        y.index_add_(0, at, HEAD(rows[at]) * rows[at, 1:2])
    return y


def joined(x):
    first, second = picked(x), x[x[..., 1] > 0]
    both = HEAD(torch.cat([first, second]))
    return both.flatten().softmax(0), both[: first.shape[0]]


def pairs(x):
    return HEAD(picked(x)) @ x[x[..., 1] > 0].T


def squeezed(x):
    return HEAD(picked(x))[:, :1].squeeze() * 2


def differences(x):
    rows = HEAD(picked(x))
    return rows[1:].tanh() * 2


def routed(x):
    rows, count = x.flatten(0, 1), (x[..., 0] > 0).sum()
    parts = rows.split(torch.stack([count, rows.shape[0] - count]).tolist())
    return HEAD(torch.cat([HEAD(part) for part in parts]) * rows[:, :1])


def of_equal_counts(x):
    return HEAD(picked(x)) + x.repeat(1, 2, 1)[F.pad(x[..., 0].roll(1) > 0, (0, 6))]


def by_class(x):
    rows = picked(x)
    boxes = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:].abs() + 1], 1)
    return HEAD(boxes[batched_nms(boxes, rows[:, 0], (rows[:, 1] > 0).long(), iou_threshold=0.3)])


def with_shortcuts_for_no_rows(x):
    rows = F.batch_norm(HEAD(picked(x)), x[0, 0], x[0, 1].abs() + 1)[None, None]
    return F.scaled_dot_product_attention(rows, rows, rows, is_causal=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "makers"),
    [
        (suppressed, {"index", "nms"}),
        slow(routed, {"split_with_sizes", "cat"}),
        slow(of_equal_counts, {"index"}),
        slow(by_class, {"index", "batched_nms"}),
        slow(with_shortcuts_for_no_rows, {"index"}),
        slow(averaged, {"index"}),
        slow(put_back, {"index"}),
        slow(experts, {"where"}),
        slow(joined, {"index", "cat", "slice"}),
        slow(pairs, {"index"}),
        slow(squeezed, {"index"}),
        slow(differences, {"index"}),
        slow(lambda x: HEAD(x.flatten(0, 1)[x[..., 0].flatten().argmax() :]), {"slice"}),
        slow(lambda x: HEAD(x[x[..., 0].round().unique().long().clamp(0, 1)]), {"_unique2"}),
    ],
)
def test_only_what_makes_a_size_stays_in_pytorch(function, makers):
    compiled = poros.compile(function, (BATCH,))
    assert left_in_torch(compiled) <= makers
    for count in (0, 1, 2, 9, 18):
        assert_close(compiled(x := with_picked(count)), function(x))


def test_a_size_with_no_bound_is_served_past_the_guess(monkeypatch, matmuls):
    def stretched(x, counts):
        return HEAD(x.repeat_interleave(counts, 0))

    monkeypatch.setattr(data_sizes, "GUESSED_BOUND", 8)
    x = torch.randn(2, 4)
    compiled = poros.compile(stretched, (x, torch.tensor([1, 2])))
    for counts, in_engine in (([0, 8], True), ([1, 8], False)):
        matmuls.clear()
        assert_close(compiled(x, torch.tensor(counts)), stretched(x, torch.tensor(counts)))
        assert bool(matmuls) == in_engine


@pytest.mark.slow
def test_too_few_rows_raise_as_in_pytorch():
    compiled = poros.compile(lambda x: HEAD(picked(x)).topk(3, 0)[0], (with_picked(9),))
    assert left_in_torch(compiled) == {"index"}
    assert_close(compiled(x := with_picked(3)), HEAD(picked(x)).topk(3, 0)[0])
    with pytest.raises(RuntimeError, match=">= 3"):
        compiled(with_picked(2))


@pytest.mark.slow
def test_checks_still_raise_for_a_bad_index():
    def looked_up(x, ids):
        return HEAD(x[ids[ids > 0]])

    x = torch.randn(3, 4)
    compiled = poros.compile(looked_up, (x, torch.tensor([0, 1, 2])), checks=True)
    assert "linear" not in left_in_torch(compiled)
    if compiled.report.executor == "simulator":  # On a GPU, PyTorch's check ends the context.
        with pytest.raises(IndexError):
            compiled(x, torch.tensor([0, 1, 3]))


@pytest.mark.slow
def test_in_fp16_and_inside_a_branch():
    def model(x):
        return torch.cond(
            x.sum() > -1e3, lambda x: HEAD(picked(x)).sum(0), lambda x: x[0, 0] * 2, (x,)
        )

    compiled = poros.compile(model, (with_picked(9),), precision="fp16")
    assert left_in_torch(compiled) == {"index"}
    for count in (0, 1, 5):
        assert_close(compiled(x := with_picked(count)), model(x), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, picked: x * torch.sym_min(picked.shape[0], 1),
        lambda x, picked: x + picked.sum() / torch.sym_max(picked.shape[0], 1),
        lambda x, picked: x + (picked[:1] * 2).exp().sum(),
    ],
)
def test_what_follows_from_a_count_holds_when_it_is_zero(function):
    def model(x):
        return function(x, x[x > 0])

    compiled = poros.compile(model, (torch.randn(8),), verify=False)
    for x in (-torch.rand(8), torch.rand(8), torch.arange(8.0) - 6):
        assert_close(compiled(x), model(x))


def broadcast(x):
    return HEAD(x[x[:, 0] > 0] + x[x[:, 0] < 0])


def with_signs(*signs):
    return torch.rand(len(signs), 4).add(0.1) * torch.tensor(signs)[:, None]


def test_sizes_that_pytorch_would_broadcast_are_refused_clearly():
    equal, unequal = with_signs(1, 1, -1, -1), with_signs(1, 1, 1, -1)
    compiled = poros.compile(broadcast, (equal,))
    compiled.save(file := io.BytesIO())
    for each in (compiled, poros.load(io.BytesIO(file.getvalue()))):
        assert_close(each(equal), broadcast(equal))
        with pytest.raises(poros.PorosError, match=r"test_data_sizes.py.* use poros.optimize"):
            each(unequal)


@pytest.mark.slow
def test_optimize_runs_sizes_that_broadcast_in_pytorch():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(broadcast(x))

    model, equal, unequal = Model(4, 2), with_signs(1, 1, -1, -1), with_signs(1, 1, 1, -1)
    fast = poros.optimize(model, lambda m: m(equal))
    for x in (equal, unequal):
        assert_close(fast(x), model(x))


def filtered(x):
    boxes, keep = HEAD(x), x[..., 0] > 0
    return boxes[keep], boxes.argmax(-1)[keep], keep.nonzero()


@pytest.mark.parametrize(
    ("function", "precision"),
    [
        (filtered, None),
        slow(lambda x: HEAD(x)[x[..., 0] > 0], "fp16"),
        slow(lambda x: (x[:, x[0, :, 0] > 0], x[..., x[0, 0] > 0], (x > 1)[x > 0]), None),
        slow(lambda x: (x.masked_select(x[..., :1] > 0), x.relu().argwhere()), None),
        slow(lambda x: (*torch.where(x > 0), x.relu().nonzero(as_tuple=True)[1]), None),
        slow(lambda x: (x.log()[x < 0], (x > 0).to(torch.uint8)[x[..., 0] > 0]), None),
    ],
)
def test_a_selection_that_is_only_returned_is_in_the_engine(function, precision):
    compiled = poros.compile(function, (with_picked(5),), precision=precision, fallback=False)
    compiled.save(file := io.BytesIO())
    bound = 1e-2 if precision else 1e-5
    for each in (compiled, poros.load(io.BytesIO(file.getvalue()))):
        assert len(each.report.engines) == 1
        for x in map(with_picked, (0, 1, 7, 18)):
            assert_close(each(x), function(x), atol=bound, rtol=bound, equal_nan=True)


def test_a_write_at_the_positions_of_a_mask_stays_in_the_engine():
    def model(x):
        x = x.clone()
        x[torch.where(x.sum(-1) > 0)] = 7
        x[(x < -1).nonzero(as_tuple=True)] = -1
        x[torch.where(x[:, 0, 0] < 0)] = torch.arange(4.0, device=x.device)
        return x

    check(model, (poros.Input(min=(1, 2, 4), max=(9, 5, 4)),))
    check(model, (torch.randn(9, 5, 4),))
