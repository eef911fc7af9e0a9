import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import poros_py as poros
from poros_py import Input, PorosError
from poros_py.testing import assert_matches, check


def assert_right_at(compiled, model, shapes):
    for shape in shapes:
        x = torch.randn(shape)
        assert_matches(compiled(x), model(x))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, :100] * 2,
        lambda x: x[:, 32:48].sum(1) + x[:, :100].shape[1],
        lambda x: x[:, -5:].flip(1),
        lambda x: x * 2 if x.shape[1] > 40 else x - 1,
        lambda x: x * 2 if x.shape[1] == 1 else x - 1,
        lambda x: x * 2 if x.shape[1] % 2 else x - 1,
        lambda x: x * 2 if x.shape[1] == 77 else x - 1,
        lambda x: x.squeeze(1) + 1,
        lambda x: F.pad(x, (0, -x.shape[1] % 8)).reshape(2, -1, 8).amax(-1),
    ],
)
def test_the_whole_range_is_served(model):
    compiled = check(model, (Input(min=(2, 1), opt=(2, 64), max=(2, 128)),))
    lengths = [1, 2, 5, 31, 32, 33, 40, 41, 47, 48, 77, 99, 100, 101, 120, 128]
    assert_right_at(compiled, model, [(2, length) for length in lengths])


def test_guards_that_only_chose_strides_cost_no_engine():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(4, 4, 1, stride=2),
        nn.Flatten(2),
    ).eval()
    compiled = check(model, (Input(min=(1, 3, 1, 1), opt=(1, 3, 24, 24), max=(4, 3, 33, 33)),))
    assert len(compiled.report.engines) == 1
    assert_right_at(compiled, model, itertools.product([1, 3], [3], [1, 8, 17], [2, 9, 33]))


def test_a_real_guard_is_enforced_on_every_call():
    def halves(x):
        return x.reshape(2, x.shape[0] // 2).sum(0)

    compiled = check(halves, (Input(min=(2,), opt=(8,), max=(16,)),))
    assert "test_dynamic_shapes.py" in compiled.report.conditions[0]
    assert_right_at(compiled, halves, [(4,), (14,)])
    for _ in range(2):
        with pytest.raises(PorosError, match=r"needs .*x.reshape.*size\(x, 0\) is 7"):
            compiled(torch.randn(7))


def test_compilation_says_which_line_narrows_the_range():
    table = torch.randn(1, 32, 8)

    def positions(x):
        return x + table[:, : x.shape[1]]

    with pytest.raises(PorosError, match=r"cannot be served whole.*py:\d+: return x \+ table"):
        poros.compile(positions, (Input(min=(1, 2, 8), opt=(2, 5, 8), max=(4, 40, 8)),))
    compiled = check(positions, (Input(min=(1, 2, 8), opt=(2, 5, 8), max=(4, 31, 8)),))
    assert_right_at(compiled, positions, [(3, 9, 8)])


def test_a_size_used_as_a_python_int_is_named():
    def unrolled(x):
        return sum(x[row] * row for row in range(x.shape[0]))

    assert_right_at(check(unrolled, (Input(min=(1, 2), max=(3, 2)),)), unrolled, [(1, 2), (2, 2)])
    with pytest.raises(PorosError, match=r"for row in range.*over 8 graph variants"):
        poros.compile(unrolled, (Input(min=(1, 2), max=(30, 2)),))


@pytest.mark.parametrize("names", [None, {0: "batch"}])
def test_sizes_that_must_be_equal(names):
    spec = Input(min=(1, 3), opt=(2, 3), max=(4, 3), names=names)
    compiled = check(lambda a, b: torch.stack([a * b, a]), (spec, spec))
    assert len(compiled.report.engines) == 1
    a, b = torch.randn(3, 3), torch.randn(3, 3)
    assert_matches(compiled(a, b), torch.stack([a * b, a]))
    with pytest.raises(PorosError, match=r"must be equal|size\(a, 0\) is 3"):
        compiled(a, b[:2])


def test_sizes_that_need_not_be_equal():
    spec = Input(min=(1, 3), opt=(2, 3), max=(4, 3))
    compiled = check(lambda a, b: torch.cat([a, b]) @ b.T, (spec, spec))
    a, b = torch.randn(1, 3), torch.randn(4, 3)
    assert_matches(compiled(a, b), torch.cat([a, b]) @ b.T)


def test_a_squeeze_of_any_axis_that_may_be_1():
    spec = Input(min=(1, 1, 1, 1), opt=(2, 2, 3, 4), max=(10, 10, 10, 10))
    compiled = check(lambda x: x.squeeze(-1), (spec,))
    shapes = [(2, 2, 3, 4), (1, 1, 2, 3), (3, 1, 2, 1), (1, 1, 1, 1)]
    assert_right_at(compiled, lambda x: x.squeeze(-1), shapes)


def test_sizes_as_results_and_as_numbers():
    def model(x):
        rows = x.shape[0]
        return (x * 2).sum(), rows, rows // 2 + 1, rows > 4, x / rows**0.5 + rows, rows / 4

    compiled = check(model, (Input(min=(2, 4), opt=(16, 4), max=(32, 4)),))
    assert_right_at(compiled, model, [(3, 4), (5, 4)])


def test_the_guards_of_an_exported_program_hold():
    class Branch(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[0] > 4 else x - 1

    program = torch.export.export(
        Branch(), (torch.randn(8),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    check(program, (Input(min=(5,), max=(9,)),))
    with pytest.raises(PorosError, match="cannot be served whole"):
        poros.compile(program, (Input(min=(2,), max=(9,)),))


def test_an_examples_values_reach_verification():
    def model(ids):
        return torch.arange(10.0)[ids - 5] / ids

    ids = torch.tensor([[5, 9, 14]])
    compiled = check(model, (Input(min=(1, 1), max=(4, 9), example=ids),))
    assert [each.inputs for each in compiled.report.agreement] == [
        "int64[1, 1]",
        "int64[1, 3]",
        "int64[4, 9]",
    ]


def test_a_question_with_one_outcome_costs_no_engine():
    def model(x):
        rows = torch.arange(9.0)[None, :, None][:, : x.shape[0]]
        return (x.contiguous() if x.shape[0] > 1 else x).sin() * x.shape[0] + rows

    assert len(check(model, (Input(min=(1, 3), max=(4, 3)),)).report.engines) == 1


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x + (0.3 if x.shape[0] > 2 else 0.4),
        lambda x: x + torch.tensor([1.0, 2.0, 3.0 if x.shape[0] > 2 else 4.0]),
        lambda x: x.sin() - x.cos() if x.shape[0] > 2 else x.cos() - x.sin(),
        lambda x: x[:, 1:] * 2 if x.shape[0] > 2 else x[:, :2] * 2,
    ],
)
def test_forms_that_differ_only_slightly_stay_apart(model):
    compiled = check(model, (Input(min=(1, 3), max=(4, 3)),))
    assert len(compiled.report.engines) == 2
    assert_right_at(compiled, model, [(rows, 3) for rows in range(1, 5)])


@pytest.mark.parametrize("loss", [F.nll_loss, F.cross_entropy])
def test_a_guarded_decomposition_with_named_results(loss):
    scores = Input(min=(1, 1), opt=(3, 3), max=(4, 4))
    classes = Input(min=(1,), max=(4,), example=torch.zeros(3, dtype=torch.int64))
    compiled = check(loss, (scores, classes))
    x, target = torch.randn(2, 4), torch.tensor([3, 1])
    assert_matches(compiled(x, target), loss(x, target))
