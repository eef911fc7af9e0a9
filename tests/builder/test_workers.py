"""The builder's worker: limits, crashes, Ctrl-C, orphans and reproducer scripts."""

import contextlib
import io
import logging
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py import progress
from poros_py.builder import jobs, limits, workers
from poros_py.network import definition, trt
from poros_py.overrides import Overrides
from poros_py.testing import assert_matches, check

X = torch.randn(4, 4)
STALLS = """
import signal, torch, poros_py as poros
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
from poros_py.network import short_reductions
short_reductions.MAX_UNROLLED = 0
def model(x):
    for axis in (1, 0) * 6:
        x = x - x.logsumexp(axis, keepdim=True)
    return x
poros.compile(model, (torch.randn(4, 4),))
"""


def normalising(rounds):
    def model(x):
        for axis in (1, 0) * rounds:
            x = x - x.logsumexp(axis, keepdim=True)
        return x

    return model


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            is_worker = b"builder.worker" in path.with_name("cmdline").read_bytes()
            if is_worker and state != "Z" and pid in (None, int(parent)):
                found.append(int(path.parent.name))
    return found


def until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.fixture(autouse=True)
def unpadded_reductions(monkeypatch):
    """Without their padding, short reductions are the surest way to stall the builder."""
    monkeypatch.setattr("poros_py.network.short_reductions.MAX_UNROLLED", 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("POROS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("POROS_CACHE_MB")


@pytest.fixture
def stalled(tmp_path):
    """A script with no main guard, on a terminal, once its build has stalled."""
    (script := tmp_path / "my script.py").write_text(STALLS)
    ours, theirs = pty.openpty()
    path = os.pathsep.join([str(Path(poros.__file__).parents[1]), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "POROS_BUILD_SECONDS": "600"}
    process = subprocess.Popen([sys.executable, script], stderr=theirs, env=environment)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = b""
        while shown.count(b"s, Building an engine") < 3:
            shown += terminal.read(999)
        (worker,) = children(process.pid)
        yield process, worker, terminal
        process.kill()
        process.wait()


def test_a_stall_is_cut_reported_remembered_and_saved(cache, built, monkeypatch, tmp_path):
    monkeypatch.setenv("POROS_BUILD_SECONDS", "2")
    model = normalising(5)
    compiled = poros.compile(model, (X,), fallback=False)
    assert_matches(compiled(X), model(X))
    assert len(compiled.report.engines) == len(compiled.report.cuts) + 1 > 1
    assert "limit of 2 s" in compiled.report.cuts[0].reason
    assert "Starts a new engine" in str(compiled.report)

    built.clear()
    assert poros.compile(model, (X,)).report == compiled.report
    compiled.save(tmp_path / "cut.poros")
    assert poros.load(tmp_path / "cut.poros", cache=False).report == compiled.report
    assert not built


@pytest.mark.slow
def test_a_stall_with_pinned_profiles_is_waited_for_once(monkeypatch):
    monkeypatch.setenv("POROS_BUILD_SECONDS", "3")
    stalls, cut = [], Overrides.with_cuts
    monkeypatch.setattr(
        Overrides, "with_cuts", lambda old, *new: stalls.append(old.profiles) or cut(old, *new)
    )
    rounds, rows = normalising(6), poros.Input(min=(2, 4), opt=(4, 4), max=(6, 4))

    def model(x):
        return rounds(x @ X.to(x.device))

    compiled = poros.compile(model, (rows,), executor="simulator", cache=False)
    assert stalls[0].pinned
    assert compiled.report.engines[0].pinned
    assert_matches(compiled(X), model(X))


@pytest.mark.slow
def test_ten_rounds_need_no_setting_and_a_higher_limit_is_tried_again(cache, built, monkeypatch):
    model = normalising(10)
    assert_matches(poros.compile(model, (X,), fallback=False)(X), model(X))
    built.clear()
    monkeypatch.setenv("POROS_BUILD_MB", "2500")
    poros.compile(model, (X,))
    assert len(built) == 1


@pytest.mark.poros_gpu
def test_kernels_that_stall_are_cut_too(monkeypatch):
    monkeypatch.setenv("POROS_BUILD_SECONDS", "5")
    model = normalising(3)
    compiled = poros.compile(model, (X,), fallback=False)
    assert compiled.report.cuts
    assert_matches(compiled(X), model(X))


@pytest.mark.poros_gpu
def test_kernels_from_a_worker_are_not_compiled_again(monkeypatch):
    monkeypatch.setattr("poros_py.lowering.chains.SAFE_PATHS", 10)
    (engine,) = check(normalising(1), (X,))._engines
    assert engine.spec.chain_cuts and engine.gpu.kernels() and not engine.gpu.new_kernels


def test_an_op_that_is_past_the_memory_limit_alone_falls_back(monkeypatch):
    monkeypatch.setenv("POROS_BUILD_MB", "1")
    monkeypatch.setattr(workers, "_POLL_SECONDS", 0)
    compiled = poros.compile(lambda x: x.sin().cos(), (X,))
    assert ["limit of 1 MB" in each.reason for each in compiled.report.fallbacks] == [True] * 2
    assert not compiled.report.cuts
    assert_matches(compiled(X), X.sin().cos())


def test_a_crash_costs_one_op_and_leaves_a_script(cache, built, monkeypatch, tmp_path, capfd):
    def begin(worker, network, *rest, real=workers._Worker.begin):
        crashes = any(layer.name.startswith("tanh") for layer in network.layers)
        if crashes:
            worker._await_start()
            worker.process.send_signal(signal.SIGSEGV)
        real(worker, network, *rest)

    monkeypatch.setattr(workers._Worker, "begin", begin)
    model = nn.Sequential(nn.Linear(4, 2000), nn.Tanh(), nn.Linear(2000, 4)).requires_grad_(False)
    compiled = poros.compile(model, (X,), precision="tf32", repro_dir=tmp_path / "it's here")
    (fallback,) = compiled.report.fallbacks
    assert (fallback.op, "crashed (SIGSEGV" in fallback.reason) == ("aten.tanh.default", True)
    assert_matches(compiled(X), model(X), max_error=5e-3)
    assert not capfd.readouterr().err

    built.clear()
    assert poros.compile(model, (X,), precision="tf32").report == compiled.report and not built

    (script,) = (tmp_path / "it's here").iterdir()
    blocked = "import sys, runpy; sys.modules.update(torch=None, poros_py=None, numpy=None); "
    command = [sys.executable, "-c", f"{blocked}runpy.run_path(sys.argv[1], run_name='__main__')"]
    done = subprocess.run([*command, script], capture_output=True, text=True)
    assert "SIGSEGV" in done.stdout and "Built a plan" in done.stdout, done.stderr


def test_ctrl_c_stops_a_stalled_build(stalled):
    process, worker, terminal = stalled
    process.send_signal(signal.SIGINT)
    until(lambda: worker not in children(None), 2)
    shown = b""
    while b"KeyboardInterrupt" not in shown:
        shown += terminal.read(999)
    assert process.wait(20)


@pytest.mark.slow
def test_a_killed_parent_leaves_no_worker(stalled):
    process, worker, _ = stalled
    process.kill()
    until(lambda: worker not in children(None), 2)


def test_one_worker_is_reused_and_replaced_if_it_has_gone():
    workers.end_idle_workers()
    check(torch.sin, (X,))
    first = children(os.getpid())
    check(torch.cos, (X,))
    assert children(os.getpid()) == first and len(first) == 1
    os.kill(first[0], signal.SIGKILL)
    until(lambda: not children(os.getpid()), 5)
    check(torch.tan, (X,))


def test_engines_build_side_by_side(monkeypatch, opaque):
    def result(worker, real=workers._Worker.result):
        building.add(worker)
        return real(worker) if len(building) > 1 else None

    building = set()
    monkeypatch.setenv("POROS_BUILD_WORKERS", "2")
    monkeypatch.setattr(workers, "_POLL_SECONDS", 0)
    monkeypatch.setattr(workers._Worker, "result", result)
    compiled = poros.compile(lambda x: opaque(x.sin()).cos(), (X,))
    assert len(compiled.report.engines) == len(building) == 2
    assert len(children(os.getpid())) == 1


def test_large_weights_and_plans_are_mapped_files(monkeypatch, tmp_path, cache):
    monkeypatch.setattr(jobs, "MAPPED_BYTES", 1)
    layer = nn.Linear(4, 4).requires_grad_(False)
    compiled = poros.compile(layer, (X,))
    assert not isinstance(compiled._engines[0].plan.data, bytes)
    compiled.save(tmp_path / "model.poros")
    compiled.export_plan(tmp_path / "model.plan")
    assert (tmp_path / "model.plan").stat().st_size == compiled.report.engines[0].plan_bytes
    for each in (compiled, poros.load(tmp_path / "model.poros"), poros.compile(layer, (X,))):
        assert_matches(each(X), layer(X))


def test_without_workers_and_with_bad_settings(monkeypatch):
    workers.end_idle_workers()
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(poros.PorosError, match=r"cannot start.*doctor.*POROS_BUILD_WORKERS=0"):
        poros.compile(torch.sin, (X,))
    monkeypatch.setenv("POROS_BUILD_WORKERS", "0")
    check(nn.Linear(4, 4), (X,))
    assert not children(os.getpid())
    monkeypatch.setenv(limits.WORKERS_VARIABLE, "many")
    with pytest.raises(poros.PorosError, match="POROS_BUILD_WORKERS is 'many'"):
        poros.compile(torch.sin, (X,))


def test_a_tensorrt_that_cannot_start_is_an_error(monkeypatch):
    def null(logger):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    definition.builder.cache_clear()
    monkeypatch.setattr(trt, "Builder", null)
    with pytest.raises(poros.PorosError, match=r"TensorRT cannot start.*poros doctor"):
        poros.compile(torch.sin, (X,))


def test_a_missing_temporary_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    workers.end_idle_workers()
    with pytest.raises(poros.PorosError, match=r"gone \(TMPDIR\)"):
        poros.compile(torch.sin, (X,))


def test_warnings_go_to_logging_and_the_report_has_the_stages(scratch_registry, caplog, capfd):
    @poros.converter(torch.ops.aten.mul.Tensor)
    def first_alone(net, x, other):
        return x + 0.0

    with caplog.at_level(logging.WARNING, "tensorrt"):
        report = poros.compile(torch.mul, (X, torch.ones(4, 4)), verify=False).report
    assert any(each.name == "tensorrt" and "input1" in each.message for each in caplog.records)
    assert not capfd.readouterr().err
    assert list(report.seconds) == ["capture", "lower", "build", "load"]
    assert "Seconds: capture" in str(report)


def test_progress_shows_in_a_notebook_and_not_in_a_pipe(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for module, is_shown in [("ipykernel.iostream", True), ("io", False)]:
        monkeypatch.setattr(sys, "stderr", type("Stream", (io.StringIO,), {"__module__": module})())
        poros.compile(torch.sin, (X,))
        assert ("poros_py: 0 s, " in sys.stderr.getvalue()) == is_shown


@pytest.mark.parametrize("dtype", [trt.int8, trt.fp8], ids=["int8", "fp8"])
def test_layers_that_only_tensorrt_knows_are_built_here_and_saved(
    dtype, scratch_registry, opaque, built, tmp_path, caplog
):
    axis = [0]

    @poros.converter(opaque.default)
    def quantised(net, x):
        scale = net.constant([0.5] * 4).raw
        small = net.layer("quantize", x, scale, dtype, axis=axis[0]).get_output(0)
        layer = net.layer("dequantize", small, scale, trt.float32, axis=axis[0])
        return net.wrap(layer, shape=x.shape, dtype=x.dtype)

    options = {"executor": "simulator", "verify": False}
    compiled = poros.compile(lambda x: opaque(x), (X,), fallback=False, **options)
    with pytest.raises(poros.PorosError, match=r"simulator.*on a GPU"):
        compiled(X)
    compiled.save(path := tmp_path / "model.poros")
    assert poros.load(path, **options).report.engines == compiled.report.engines
    assert len(built) == 1 and "rebuilt" not in caplog.text
    axis[0] = 1
    poros.load(path, **options)
    assert len(built) == 2
