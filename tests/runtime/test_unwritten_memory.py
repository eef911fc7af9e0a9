"""The first call at a new shape refuses a result that depends on what scratch memory held."""

import itertools
import math
import re
from types import SimpleNamespace

import pytest
import torch

import poros_py as poros
from poros_py.runtime.unwritten_memory import checked_run
from poros_py.testing import assert_matches, check
from tests.known_bugs.decoder import RANGES, Decoder, let_matmuls_merge, prompts

X = torch.tensor([1.0, 2.0])


def run(engine):
    """Checks a stand-in, which is given two floats of scratch memory. Also counts its calls."""
    fills = []

    def call(inputs, device, stream, fill):
        fills.append(fill)
        return engine(torch.full((8,), fill, dtype=torch.uint8).view(torch.float32))

    return checked_run(SimpleNamespace(run=call), [X], X.device, 0), len(fills)


@pytest.mark.parametrize(
    ("outputs", "calls"), [([X, X.half()], 1), ([X * math.nan], 2), ([X, X.long(), X[:0]], 2)]
)
def test_a_sound_engine_passes(outputs, calls):
    assert run(lambda scratch: outputs) == (outputs, calls)


@pytest.mark.parametrize(
    "engine",
    [lambda scratch: [X, X + 0 * scratch], lambda scratch: [X, X + scratch > 0]],
    ids=["floats", "bools"],
)
def test_an_engine_that_reads_its_scratch_memory_is_refused(engine):
    with pytest.raises(poros.PorosError, match=r"has not written at shapes \[\[2\]\].*shapes="):
        run(engine)


def test_integers_that_differ_on_each_run_are_no_reason_to_refuse():
    count = itertools.count()
    assert run(lambda scratch: [torch.tensor(next(count))])[0] == [1]


@pytest.mark.parametrize("merges", [False, True])
def test_float32_matmuls_of_one_operand_stay_apart_in_the_plan(merges, monkeypatch):
    if merges:
        let_matmuls_merge(monkeypatch)
    weights, x = torch.randn(5, 16, 16).unbind(), torch.randn(2, 3, 16)
    compiled = check(lambda x: math.prod(x @ each for each in weights), (x,))
    plan = compiled._engines[0].plan.data
    assert bool(re.search(rb"matrix_multiply#\d+\+", plan)) == merges


@pytest.mark.poros_gpu
def test_each_shape_of_a_decoder_is_right():
    model = Decoder()
    compiled = check(model, RANGES)
    for inputs in prompts():
        assert_matches(compiled(*inputs), model(*inputs), max_error=1e-4)


@pytest.mark.poros_gpu
def test_with_merged_matmuls_each_shape_is_right_or_refused_and_the_way_out_works(monkeypatch):
    let_matmuls_merge(monkeypatch)
    model, refused = Decoder(), []
    compiled = poros.compile(model, RANGES)
    for inputs in prompts():
        try:
            assert_matches(compiled(*inputs), model(*inputs), max_error=1e-4)
        except poros.PorosError as error:
            assert "has not written" in str(error)
            refused.append(inputs)
    assert len(refused) < 8
    for inputs in refused[:1]:
        compiled = poros.compile(model, RANGES, shapes=[[x.shape for x in inputs]])
        assert_matches(compiled(*inputs), model(*inputs), max_error=1e-4)
