import dataclasses
import json
import logging
import lzma
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.builder import keys
from poros_py.graph.pytrees import outline_of, tree_of
from poros_py.graph.torch_private import pytree
from poros_py.network import registry
from poros_py.testing import assert_matches
from tests.saving.sources import Result, Version1

ROOT = Path(__file__).parents[2]
ROWS = poros.Input(min=(2, 4), opt=(4, 4), max=(6, 4))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my model.poros"


def assert_behaves_as(loaded, model):
    for rows, sign in [(2, 1), (2, -1), (3, 1), (6, -1), (6, 1)]:
        batch = {"x": sign * torch.arange(rows * 4.0).reshape(rows, 4).cos()}
        with torch.no_grad():
            assert_matches(loaded(batch, scale=2), model(batch, scale=2))


def test_a_version_1_file_opens_whole(path):
    """It was saved with no GPU, under TensorRT-RTX 1.6."""
    path.write_bytes(lzma.decompress(Path(__file__).with_name("version1.poros.xz").read_bytes()))
    loaded = poros.load(path)
    assert loaded.report.engines and loaded.report.fallbacks and loaded.report.agreement
    assert_behaves_as(loaded, Version1())
    with pytest.raises(poros.PorosError, match="the range 2 to 6"):
        loaded({"x": torch.randn(7, 4)}, scale=2)
    loaded.load_weights({"linear.bias": torch.zeros(4)})


def test_a_loaded_model_goes_on_where_it_was_saved(path, built, caplog):
    model = Version1()
    compiled = poros.compile(model, ({"x": ROWS},), kwargs={"scale": 2})
    assert_behaves_as(compiled, model)
    compiled.save(path)
    built.clear()
    loaded = poros.load(path)
    assert "rebuilt" not in caplog.text and not built
    assert loaded.report == compiled.report
    assert type(loaded({"x": torch.ones(2, 4)}, scale=2)) is Result
    model.calls += 1
    assert_behaves_as(loaded, model)


FRESH = """
import sys, torch, poros_py
for name in ("pickle.loads", "pickle.load", "torch.load"):
    setattr(sys.modules[name.split(".")[0]], name.split(".")[1], None)
y = poros_py.load(sys.argv[1])(torch.ones(2, 4))
assert not {"tests", "paddle", "transformers"} & sys.modules.keys()
print(type(y).__name__, y.scores.tolist(), y["scores"] is y[0], y.extras.extras)
"""


@dataclasses.dataclass
class Answer:
    scores: torch.Tensor
    extras: Result


torch.export.register_dataclass(Answer, serialized_type_name="tests.Answer")


def test_it_loads_in_a_fresh_process_without_its_source(path):
    def model(x):
        return Answer(torch.linalg.inv(x @ x.T + 4 * torch.eye(2)) * 48 + 1, Result(x, "text"))

    poros.compile(model, (torch.ones(2, 4),)).save(path)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-c", FRESH, path],
        capture_output=True,
        text=True,
        env=environment,
        cwd=path.parent,
    )
    name, rest = done.stdout.split(" ", 1) if done.stdout else pytest.fail(done.stderr)
    assert (name, rest.rpartition("]")[2].split()) == ("Answer", ["True", "text"])
    assert_matches(
        torch.tensor(json.loads(rest.rpartition("]")[0] + "]")), model(torch.ones(2, 4)).scores
    )


def test_an_input_of_a_class_that_was_not_imported_at_loading_is_taken(path, monkeypatch):
    x = torch.randn(3)
    poros.compile(lambda pair: pair.scores - pair.extras, (Result(x, x * 2),)).save(path)
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, Result.__module__)
        loaded = poros.load(path)
    assert_matches(loaded(Result(x, x * 3)), -2 * x)
    with pytest.raises(poros.PorosError, match="not nested as it was"):
        loaded([x, x])


def test_nests_keep_their_classes():
    x = torch.ones(2)
    for nest in [x, (x, [x, {3: x, "a": ()}]), x.max(0), Result(x, [x]), Answer(x, Result(x, x))]:
        tree = pytree.tree_structure(nest)
        assert tree_of(outline_of(tree)) == tree


def test_a_loop_and_every_kind_of_constant_are_kept(path):
    @torch.jit.script
    def halve(x, limit: float):
        while bool(x.abs().max() > limit):
            x = x / 2
        return x

    weights = [torch.randn(4, dtype=dtype) for dtype in (torch.bfloat16, torch.complex128)]
    for model, inputs in [
        (halve, (torch.randn(4) * 99, 0.5)),
        (
            lambda x: ((x * weights[0]).masked_fill(x > 0, torch.nan), x * weights[1] * 2j),
            (torch.randn(4),),
        ),
    ]:
        poros.compile(model, inputs).save(path)
        assert_matches(poros.load(path)(*inputs), model(*inputs))


def test_plans_for_another_tensorrt_are_rebuilt_and_verified(path, monkeypatch, caplog):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()).requires_grad_(False), torch.randn(2, 4)
    poros.compile(model, (ROWS,), precision="fp16", torch_ops=["sigmoid"]).save(path)
    monkeypatch.setattr(keys.trt, "__version__", "1.0")
    with caplog.at_level(logging.DEBUG, "poros_py"):
        loaded = poros.load(path)
    assert "rebuilt from its graph" in caplog.text and "Comparing with" in caplog.text
    assert (loaded.report.precision, len(loaded.report.fallbacks)) == ("fp16", 1)
    assert_matches(loaded(x), model(x), max_error=2e-3)


def test_a_converter_that_has_gone_wrong_since_is_caught(path, scratch_registry):
    x = torch.randn(2, 4)
    poros.compile(torch.sigmoid, (ROWS,)).save(path)
    poros.converter(torch.ops.aten.sigmoid.default)(lambda net, x: x * 2)
    loaded = poros.load(path)
    assert "first to diverge" in loaded.report.fallbacks[0].reason
    assert_matches(loaded(x), x.sigmoid())


@pytest.mark.poros_gpu
def test_a_file_from_the_simulator_runs_on_the_gpu(path, built):
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    poros.compile(model, (ROWS,), executor="simulator").save(path)
    built.clear()
    loaded = poros.load(path, device=0)
    assert loaded.report.executor == "gpu" and not built
    assert_matches(loaded(x.cuda()), model(x))


@pytest.mark.poros_gpu
def test_any_program_is_loaded_without_lowering(path, monkeypatch):
    monkeypatch.setattr(registry, "_from_users", {})
    model, wide, x = Version1(), nn.Linear(512, 512).requires_grad_(False), torch.randn(2, 512)
    poros.compile(model, ({"x": ROWS},), kwargs={"scale": 2}).save(path)
    poros.compile(wide, (x,)).save(other := path.with_name("wide.poros"))
    monkeypatch.delattr("poros_py.compiler.lower")
    assert_behaves_as(poros.load(path), model)
    assert_matches(poros.load(other)(x), wide(x))
    assert other.stat().st_size < 2 * wide.weight.nbytes


def test_saving_through_a_link_keeps_the_link_and_the_mode(path):
    shutil.copy(__file__, path)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    poros.compile(torch.relu, (ROWS,)).save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert poros.load(path).report.engines


@pytest.mark.poros_gpu
def test_one_engine_is_loaded_without_lowering_unless_a_converter_is_new(path, monkeypatch):
    monkeypatch.setattr(registry, "_from_users", {})
    linear = nn.Linear(4, 3).requires_grad_(False)

    def model(x, y):
        return {"second": linear(y).sin(), "first": x.cos()}

    compiled, (x, y) = poros.compile(model, (ROWS, ROWS)), torch.randn(2, 5, 4)
    compiled.save(path)
    with monkeypatch.context() as patch:
        patch.delattr("poros_py.compiler.lower")
        poros.load(path).save(path)
        loaded = poros.load(path)
    assert loaded.report == compiled.report
    assert_matches(loaded(x, y), model(x, y))
    plan = path.with_suffix(".plan")
    assert loaded.export_plan(plan) == compiled.export_plan(plan)

    poros.converter(torch.ops.aten.cos)(lambda net, x: x * 2)
    assert_matches(poros.load(path, verify=False)(x, y)["first"], x * 2)
