"""The model sweep gives each model the verdict that it deserves."""

import pytest
import torch
from torch import nn

import poros_py as poros
from graphs.models import catalogue, judging
from graphs.models.case import JUDGED, MAX, MIN, OPT, Case
from graphs.models.comparing import difference
from graphs.models.results import Verdict
from graphs.models.weights import cut, drop_repeated_blocks
from poros_py.verification.trial import Trial

EXECUTOR = "gpu" if torch.cuda.is_available() else "simulator"


class Then(nn.Module):
    def __init__(self, then=torch.relu):
        super().__init__()
        self.linear, self.then = nn.Linear(4, 4), then

    def forward(self, x):
        return self.then(self.linear(x))


def case_of(model):
    return Case(model.eval(), lambda batch, length: (torch.randn(batch, length, 4),))


def judged(model):
    return list(judging.judge("ours/model", case_of(model), EXECUTOR))[-1]


def test_a_model_in_one_engine_compiles():
    outcome = judged(Then())
    assert (outcome.verdict, outcome.reasons) == (Verdict.COMPILES, [])


def test_verification_misses_a_judged_shape_where_only_the_batch_varies(monkeypatch):
    batches, real = [], Trial.actual

    def actual(trial, *rest):
        batches.append(len(trial.inputs[0]))
        return real(trial, *rest)

    monkeypatch.setattr(Trial, "actual", actual)
    case = Case(Then().eval(), lambda batch, _: (torch.randn(batch, 4),))
    assert list(judging.judge("ours/model", case, EXECUTOR))[-1].verdict is Verdict.COMPILES
    assert {MIN.batch, MAX.batch} <= set(batches)
    assert {size.batch for size in JUDGED} - set(batches)


def test_a_fallback_names_its_op(opaque):
    outcome = judged(Then(opaque))
    assert outcome.verdict is Verdict.FALLS_BACK
    assert "opaque" in outcome.reasons[0]


def test_a_model_that_compile_refuses_goes_through_optimize(monkeypatch):
    monkeypatch.setattr("poros_py.optimizing.checking.TIMED_ON", ())  # PyTorch wins at a toy.
    outcome = judged(Then(lambda x: torch.from_numpy(x.cpu().numpy() + 1)))
    assert (outcome.verdict, outcome.share) == (Verdict.OPTIMIZES, 1.0)
    assert "cannot be captured" in outcome.refusal


def test_a_result_that_is_wrong_only_where_verification_does_not_look(monkeypatch):
    real = poros.CompiledModel.__call__
    tried = {size.length for size in (MIN, OPT, MAX)}
    assert not tried & {size.length for size in JUDGED}

    def off(self, x):
        return real(self, x) * (1 if x.shape[1] in tried else 1.01)

    monkeypatch.setattr(poros.CompiledModel, "__call__", off)
    assert judged(Then()).verdict is Verdict.WRONG


@pytest.mark.parametrize(
    "actual",
    [
        {"x": torch.tensor([1.0, 2.1, -1e9]), "n": torch.tensor([5000])},
        {"x": torch.tensor([1.0, torch.nan, -1e9]), "n": torch.tensor([5000])},
        {"x": torch.tensor([1.0, 2.0, -1e9]), "n": torch.tensor([5001])},
        {"x": torch.tensor([1.0, 2.0, -1e9]), "n": torch.tensor([5000]).int()},
        {"x": torch.tensor([[1.0, 2.0, -1e9]]), "n": torch.tensor([5000])},
        {"x": torch.tensor([1.0, 2.0, -1e9])},
    ],
)
def test_differences_are_found_beside_a_masks_huge_value(actual):
    expected = {"x": torch.tensor([1.0, 2.0, -1e9]), "n": torch.tensor([5000])}
    assert difference(actual, expected)
    assert not difference(expected | {"x": expected["x"] * 1.0001}, expected)


@pytest.mark.parametrize(
    ("then", "complaint"),
    [
        (torch.zeros_like, "hardly depend"),
        (torch.rand_like, "random"),
        (torch.log, "NaN"),
        (lambda x: x.view(2, 32), "invalid for input"),
    ],
)
def test_a_model_that_cannot_tell_right_from_wrong_is_not_judged(monkeypatch, then, complaint):
    class Library:
        cases = staticmethod(lambda name: [lambda: case_of(Then(then))])

    monkeypatch.setattr(catalogue, "library", lambda name: Library)
    outcome = list(judging.progress_of("ours/model", EXECUTOR))[-1]
    assert outcome.verdict is Verdict.NOT_CONSTRUCTED
    assert complaint in outcome.reasons[0]


def test_cutting_keeps_one_block_of_each_design():
    def block(width):
        return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))

    model = drop_repeated_blocks(nn.Sequential(block(8), block(8), block(16), block(16)))
    assert [each[0].out_features for each in model] == [8, 16]


def test_cutting_narrows_a_wide_classifier():
    model = cut(nn.Sequential(nn.Linear(4, 4096), nn.ReLU(), nn.Linear(4096, 2)))
    assert model[0](torch.ones(4)).shape == (128,) and model(torch.ones(4)).shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["transformers/bert", "timm/vgg", "torchvision/resnet18", "torchaudio/Wav2Letter"]
)
def test_a_model_of_each_library(name):
    library, _, model = name.partition("/")
    pytest.importorskip(library)
    assert model in catalogue.library(library).names()
    assert list(judging.progress_of(name, EXECUTOR))[-1].verdict is Verdict.COMPILES


def test_image_sizes_become_constants_only_after_a_refusal():
    class Packed(nn.Linear):
        def forward(self, x, grid_thw):
            counts = [len(range(count)) for count in grid_thw.prod(1).tolist()]
            return [super(Packed, self).forward(each) for each in x.split(counts, 1)]

    def arguments(batch, _):
        return {"x": torch.randn(batch, 6, 4), "grid_thw": torch.tensor([[1, 2, 3]])}

    outcome = list(judging.judge("ours/model", Case(Packed(4, 4), arguments), EXECUTOR))[-1]
    assert outcome.verdict is Verdict.COMPILES and outcome.has_constants and outcome.refusal
