import pytest
import torch
from torch import nn

from poros_py import PorosError, replay
from poros_py import compat as poros
from poros_py.testing import assert_matches


@pytest.fixture
def model(poros_device):
    layers = nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4), nn.Sigmoid()
    return nn.Sequential(*layers).to(poros_device).requires_grad_(False)


@pytest.fixture
def rows(poros_device):
    return lambda count: (torch.randn(count, 16, device=poros_device),)


def test_a_poros_script_runs_with_one_import_changed(model, rows, tmp_path):
    options = poros.PorosOptions()
    options.is_dynamic, options.use_fp16, options.device_id = True, True, 0
    poros.save(
        poros.compile(model, [rows(8), rows(1), rows(4)], options), str(tmp_path / "model.pt")
    )
    loaded = poros.load(str(tmp_path / "model.pt"), options)
    assert (loaded.report.precision, len(loaded.report.engines)) == ("fp16", 1)
    for inputs in (rows(1), rows(5), rows(8)):
        assert_matches(loaded(*inputs), model(*inputs), max_error=2e-3)


@pytest.mark.parametrize(
    ("options", "precision", "engines", "fallbacks"),
    [
        (None, "tf32", 1, 0),
        ({"use_nvidia_tf32": False, "preprocess_mode": 1, "long_to_int": False}, None, 1, 0),
        ({"unsupport_op_list": ["aten::relu"]}, "tf32", 2, 1),
        ({"unsupport_op_list": ["aten::relu"], "unconst_ops_thres": 1}, "tf32", 1, 2),
        ({"unconst_ops_thres": 4}, "tf32", 0, 4),
    ],
)
def test_options(model, rows, options, precision, engines, fallbacks):
    inputs = rows(2)
    compiled = poros.compile(model, inputs, options)
    report = compiled.report
    assert (report.precision, len(report.engines), len(report.fallbacks)) == (
        precision,
        engines,
        fallbacks,
    )
    assert_matches(compiled(*inputs), model(*inputs), max_error=2e-3)


def test_debug_talks(model, rows, capsys):
    poros.compile(model, rows(2)[0], {"debug": True})
    assert "Building an engine" in capsys.readouterr().err


def test_the_workspace_limit_reaches_tensorrts_builder(model, rows, monkeypatch):
    limits, real = [], replay.config_of

    def config_of(trt, builder, job):
        config = real(trt, builder, job)
        limits.append(config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE))
        return config

    monkeypatch.setattr(replay, "config_of", config_of)
    monkeypatch.setattr("poros_py.builder.plans.worker_count", lambda _: 0)
    poros.compile(model, rows(2)[0], {"max_workspace_size": 2**28})
    assert limits == [2**28]


@pytest.mark.parametrize(
    ("counts", "options", "message"),
    [
        ([2], {"device": "XPU"}, "only NVIDIA GPUs"),
        ([2], {"use_fp16": "no"}, "use_fp16 is 'no'"),
        ([2], {"fp16": True}, "no option 'fp16'"),
        ([2], {"preprocess_mode": 2}, "0 scripts and 1 traces"),
        ([2, 1], {}, "set is_dynamic"),
        ([2, 1], {"is_dynamic": True}, "three like sets"),
        ([1, 4, 8], {"is_dynamic": True}, "order its sets max, min, opt"),
        ([], {}, "no list of inputs"),
    ],
)
def test_bad_options_and_inputs(model, rows, counts, options, message):
    with pytest.raises(PorosError, match=message):
        poros.compile(model, list(map(rows, counts)), options)


def test_a_file_of_poros_itself_is_refused(model, tmp_path):
    torch.jit.script(model).save(tmp_path / "old.pt")
    with pytest.raises(PorosError, match="Baidu's Poros"):
        poros.load(tmp_path / "old.pt", poros.PorosOptions())
