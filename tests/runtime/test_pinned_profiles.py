"""Pinned profiles, the batch ladder and `warm_up`."""

import copy
import io
import re

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.network import trt
from poros_py.runtime import engine
from poros_py.testing import assert_matches

BATCH = poros.Input(min=(1, 8), opt=(3, 8), max=(8, 8), names={0: "batch"})
TEXT = poros.Input(min=(1, 2, 8), opt=(2, 6, 8), max=(4, 40, 8), names={0: "batch", 1: "length"})


@pytest.fixture(scope="module")
def model():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()).requires_grad_(False)


@pytest.fixture(scope="module")
def laddered(model):
    return poros.compile(model, (BATCH,))


def pinned(compiled, field="pinned"):
    (summary,) = compiled.report.engines
    return [tuple(map(int, re.findall(r"= (\d+)", each))) for each in getattr(summary, field)]


def reloaded(compiled):
    compiled.save(file := io.BytesIO())
    return poros.load(io.BytesIO(file.getvalue()))


def assert_right(compiled, model, shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    results = list(map(compiled, inputs))
    assert_matches(results, list(map(model, inputs)))
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in results)


def test_the_opt_shape_and_a_ladder_are_pinned_and_saved(model, laddered):
    for compiled in (laddered, reloaded(laddered)):
        assert pinned(compiled) == [(1,), (2,), (3,), (4,), (8,)]
        assert compiled.report.engines[0].padded == "size(batch)"
        assert not compiled._engines[0].spec.uses_range
        assert_right(compiled, model, [(count, 8) for count in range(1, 9)])
    assert "Pinned profiles" in str(laddered.report)


def test_a_call_is_padded_up_to_the_next_rung(laddered, monkeypatch):
    seen, pad = [], engine._padded
    monkeypatch.setattr(engine, "_padded", lambda x, shape: seen.append(shape) or pad(x, shape))
    for count in range(1, 9):
        laddered(torch.randn(count, 8))
    assert seen == [(8, 8)] * 3


def test_padding_divides_by_no_zero(model):
    def shares(x):
        return model(x), 100 // x.abs().add(1).floor().mul(x.ne(0)).long()

    x = torch.randn(5, 8)
    assert_matches(poros.compile(shares, (BATCH,), verify=False)(x), shares(x))


def test_rows_that_mix_are_never_padded_and_the_report_says_why(model):
    def centred(x):
        return model(x - x.mean(0))

    compiled = poros.compile(centred, (BATCH,))
    assert pinned(compiled) == [(3,)] and compiled.report.engines[0].padded is None
    assert "no batch ladder because of aten.mean" in compiled.report.profile_notes[0]
    assert_right(compiled, centred, [(count, 8) for count in range(1, 9)])


@pytest.mark.parametrize("mixes", [False, True])
def test_a_count_that_depends_on_data_is_padded_to_a_power_of_two(model, mixes, monkeypatch):
    def heads(x):
        return model(x[x[:, 0] > 0]).softmax(0 if mixes else 1)

    compiled = poros.compile(heads, (torch.randn(12, 8),))
    seen, pad = [], engine._padded
    monkeypatch.setattr(engine, "_padded", lambda x, shape: seen.append(shape[0]) or pad(x, shape))
    for count in (0, 3, 4, 5, 9):
        x = torch.rand(12, 8) * torch.where(torch.arange(12) < count, 1, -1)[:, None]
        assert_matches(compiled(x), heads(x))
    assert seen == ([] if mixes else [4, 8, 12])


def test_users_name_shapes_and_turn_the_ladder_off(model):
    compiled = poros.compile(
        model, (TEXT,), shapes=[(3, 9, 8), [torch.ones(1, 40, 8)]], ladder=False
    )
    assert pinned(compiled) == [(1, 40), (2, 6), (3, 9)]
    assert_right(compiled, model, [(3, 9, 8), (1, 40, 8), (2, 9, 8), (2, 6, 8)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": [(9, 8)]}, r"shapes has \(9, 8\), where input .* range 1 to 8"),
        ({"shapes": [(2, 8, 1)]}, r"shapes has \(2, 8, 1\)"),
        ({"shapes": (2, 8)}, r"as in shapes=\[\(3, 8\)\]"),
        ({"shapes": "2x8"}, "give a list"),
        ({"shapes": [(2, 8)] * 17}, "at most 16"),
        ({"ladder": [1, 2]}, "give True or False"),
    ],
)
def test_bad_shapes_are_refused_before_anything_is_built(model, options, message, built):
    with pytest.raises(poros.PorosError, match=message):
        poros.compile(model, (BATCH,), **options)
    assert not built


def test_a_padded_call_that_is_wrong_costs_the_profiles_and_no_op(model, monkeypatch):
    cut = engine._cut
    monkeypatch.setattr(engine, "_cut", lambda x, shape: cut(x.flip(0), shape))
    compiled = poros.compile(model, (BATCH,))
    for each in (compiled, reloaded(compiled)):
        assert not pinned(each) and not each.report.fallbacks and len(each.report.agreement) == 3
        assert each.report.profile_notes[0].startswith("No shape is pinned")
        assert_right(each, model, [(5, 8)])


def test_profiles_that_fail_to_build_are_given_up(model, built):
    built.refuses = lambda network: network.pinned
    compiled = poros.compile(model, (BATCH,))
    assert not pinned(compiled) and not compiled.report.fallbacks
    assert compiled.report.profile_notes[0].startswith("No shape is pinned")


def test_a_repaired_model_gets_its_profiles(model):
    def overflowing(x):
        return model(nn.functional.linear(x * 300, torch.eye(8) * 300) / 9e4)

    compiled = poros.compile(overflowing, (BATCH,), precision="fp16")
    assert compiled.report.kept_in_float32 and len(pinned(compiled)) == 5


def test_an_exported_plan_has_the_range_as_its_only_profile(laddered, tmp_path, built):
    laddered.export_plan(tmp_path / "model.plan")
    assert [network.pinned for network in built] == [()]
    if laddered.report.executor == "gpu":
        runtime = trt.Runtime(trt.Logger())
        loaded = runtime.deserialize_cuda_engine((tmp_path / "model.plan").read_bytes())
        assert loaded.num_optimization_profiles == 1


def test_warm_up_pins_common_shapes_warms_the_rest_and_is_saved(model):
    compiled = poros.compile(model, (TEXT,))
    shapes = [(3, 9, 8)] * 30 + [(1, 17, 8), (4, 33, 8), (3, 6, 8)]
    compiled.warm_up(torch.randn(shape) for shape in shapes)
    for each in (compiled, reloaded(compiled)):
        assert pinned(each) == [(1, 6), (2, 6), (3, 9), (4, 6)]
        assert pinned(each, "warm") == [(1, 17), (4, 33)]
        assert each.report.agreement
        assert_right(each, model, [*shapes[-4:], (2, 9, 8), (2, 11, 8)])


def test_warm_up_leaves_state_and_takes_keywords():
    class Counting(nn.Linear):
        def forward(self, x):
            self.total += x.sum()
            return super().forward(x) + self.total

    source = Counting(8, 8).requires_grad_(False)
    source.register_buffer("total", torch.zeros(()))
    compiled, x = poros.compile(source, (BATCH,)), torch.randn(5, 8)
    assert_matches(compiled(x), source(x))
    compiled.warm_up([{"x": x}, (x,)])
    assert pinned(compiled) == [(3,), (5,)]
    assert_matches(compiled(x), source(x))


def test_a_loaded_model_warms_up_on_an_empty_call_and_refuses_what_it_cannot_run(model):
    def pairs(x):
        return model(x).reshape(x.shape[0] // 2, 16)

    spec = poros.Input(min=(0, 8), opt=(2, 8), max=(8, 8))
    compiled = reloaded(poros.compile(pairs, (spec,)))
    with pytest.raises(poros.PorosError, match=r"calls has an entry where .* is 3"):
        compiled.warm_up([torch.ones(3, 8)])
    compiled.warm_up([torch.ones(0, 8), torch.ones(6, 8)])
    assert pinned(compiled) == [(2,), (6,)] and compiled.report.agreement


def test_a_warm_up_that_fails_changes_nothing(model, laddered, built, caplog):
    compiled = copy.deepcopy(laddered)
    for calls, message in [
        ([], "is empty"),
        (torch.ones(2, 8), "a list"),
        ([torch.ones(9, 8)], "1 to 8"),
    ]:
        with pytest.raises(poros.PorosError, match=message):
            compiled.warm_up(calls)
    built.refuses = lambda network: network.pinned
    compiled.warm_up([torch.ones(5, 8)])
    assert "stays as it was" in caplog.text and pinned(compiled) == pinned(laddered)
    assert_right(compiled, model, [(5, 8)])


@pytest.mark.poros_gpu
def test_every_profile_is_verified(model, monkeypatch):
    seen, call = set(), engine.GpuEngine.__call__
    monkeypatch.setattr(
        engine.GpuEngine, "__call__", lambda self, xs: seen.add(xs[0].shape[:2]) or call(self, xs)
    )
    compiled = poros.compile(model, (TEXT,), shapes=[(3, 9, 8)])
    assert seen > set(pinned(compiled))
    seen.clear()
    compiled.warm_up([torch.randn(2, length, 8) for length in range(10, 35)])
    assert (
        seen > {*pinned(compiled), *pinned(compiled, "warm")}
        and len(pinned(compiled, "warm")) == 25
    )
