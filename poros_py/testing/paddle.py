"""Paddle as the oracle, also where Paddle is absent.

With `POROS_PADDLE_RECORD=DIR`, each program, its inputs and Paddle's outputs are kept in a folder.
With `POROS_PADDLE_REPLAY=DIR`, the same tests read them from there and never import Paddle.
"""

import atexit
import functools
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from poros_py.compiled import CompiledModel
from poros_py.errors import PorosError
from poros_py.frontends.paddle.block_arguments import copied_block_arguments
from poros_py.frontends.paddle.legacy import convert
from poros_py.graph.inputs import Input
from poros_py.testing.checking import assert_matches, check

RECORD = "POROS_PADDLE_RECORD"
REPLAY = "POROS_PADDLE_REPLAY"

_MODEL, _RUNS = "model.json", "runs.pt"
_written: set[Path] = set()


@dataclass(frozen=True)
class PaddleCase:
    name: str
    """Names the recording, so no two cases may share it."""
    build: Callable[..., Any]
    """Takes the `paddle` module and the inputs. Returns a tensor, or a dict that names several."""
    inputs: tuple[Tensor | Input, ...]
    """A tensor is fed as it is. An `Input` gets random values at its min, opt and max shapes."""
    is_legacy: bool = False
    """Whether to build it as Paddle 2 did. The recording then holds its translation."""
    eager: Callable[..., Any] | None = None
    """Like `build`, but run eagerly: the oracle for a program that Paddle saves and cannot run."""
    recorder: str | None = None
    """A module that records this case with its others, when it is run in a process of its own."""


class Run(NamedTuple):
    inputs: list[Tensor]
    outputs: dict[str, Tensor]


class Recording(NamedTuple):
    model: Path
    runs: list[Run]


def assert_matches_paddle(
    model: Callable[..., Any], recording: Recording, device: str = "cpu", **tolerance: float
) -> None:
    """Fails unless `model` gives Paddle's outputs on each recorded run, by `assert_matches`."""
    __tracebackhide__ = True
    for run in recording.runs:
        results = model(*(x.to(device) for x in run.inputs))
        results = results if isinstance(results, tuple) else (results,)
        named = dict(zip(run.outputs, (result.cpu() for result in results), strict=True))
        assert_matches(named, run.outputs, **tolerance)


def check_paddle(case: PaddleCase, precision: str | None = None, **tolerance: Any) -> CompiledModel:
    """Fails unless `check` passes on the case's saved program, and its engines match Paddle."""
    __tracebackhide__ = True
    recording = record(case)
    compiled = check(recording.model, case.inputs, precision=precision, **tolerance)
    assert_matches_paddle(compiled, recording, **tolerance)
    return compiled


def is_replaying() -> bool:
    return bool(os.environ.get(REPLAY))


def recorded(name: str, write: Callable[[Any, Path], None]) -> Path:
    """The folder that `write(paddle, folder)` fills, now or in the run that is replayed."""
    if is_replaying():
        folder = Path(os.environ[REPLAY], name)
        if not folder.is_dir():
            raise PorosError(f"{folder} is not recorded; run this test with Paddle and {RECORD}")
        return folder
    if find_spec("paddle") is None:
        raise PorosError(
            f"{name} needs Paddle; install paddlepaddle==3.3.1, or set {REPLAY} to a folder "
            f"that a run with {RECORD} has filled"
        )
    folder = Path(os.environ.get(RECORD) or _scratch(), name)
    if folder not in _written:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Several test workers may record one case, so each file appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            paddle = importlib.import_module("paddle")
            paddle.set_device("cpu")
            with copied_block_arguments(paddle):
                write(paddle, Path(draft))
            folder.mkdir(exist_ok=True)
            for file in [each for each in Path(draft).rglob("*") if each.is_file()]:
                target = folder / file.relative_to(draft)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        _written.add(folder)
    return folder


@functools.cache
def _scratch() -> str:
    folder = tempfile.mkdtemp(prefix="poros-paddle-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def record(case: PaddleCase) -> Recording:
    """Saves the case's program with random weights, and has Paddle run the saved files."""
    if module := case.recorder:
        return load_recording(recorded(module, lambda _, to: _record_apart(module, to)) / case.name)

    def write(paddle: Any, folder: Path) -> None:
        model = folder / ("legacy.pdmodel" if case.is_legacy else _MODEL)
        names = save_case(paddle, case, model)
        feeds = _feeds(case.inputs)
        if case.eager:
            save_runs(folder, [_run_eagerly(paddle, case.eager, feed) for feed in feeds])
        else:
            save_runs(folder, run_model(paddle, model, feeds, names))
        if case.is_legacy:
            convert(model, folder / _MODEL)

    return load_recording(recorded(case.name, write))


def _record_apart(module: str, folder: Path) -> None:
    environment = os.environ | {RECORD: str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    for _ in range(3):  # Paddle 3.3.1 crashes on lists now and then, even in a new process.
        ended = subprocess.run([sys.executable, "-m", module], env=environment)
        if ended.returncode != -signal.SIGSEGV:
            break
    ended.check_returncode()


def load_recording(folder: Path) -> Recording:
    runs = torch.load(folder / _RUNS, weights_only=True)
    return Recording(folder / _MODEL, [Run(*run) for run in runs])


def save_runs(folder: Path, runs: Sequence[Run]) -> None:
    """Writes Paddle's inputs and outputs.

    With a `model.json` beside them, the runs make a folder that `load_recording` reads.
    """
    torch.save([tuple(run) for run in runs], folder / _RUNS)


def run_model(
    paddle: Any, model: Path, feeds: Sequence[Sequence[Tensor]], names: Sequence[str] = ()
) -> list[Run]:
    """Has Paddle run a saved model on each of `feeds`. `names` label its outputs."""
    runs = []
    with _static(paddle, model) as executor:
        prefix = str(model.with_suffix(""))
        program, inputs, outputs = paddle.static.load_inference_model(prefix, executor)
        labels = names or [f"output {index}" for index in range(len(outputs))]
        for feed in feeds:
            arrays = {name: x.numpy().copy() for name, x in zip(inputs, feed, strict=True)}
            results = executor.run(program, feed=arrays, fetch_list=outputs, return_numpy=False)
            tensors = (torch.from_numpy(np.array(result)) for result in results)
            runs.append(Run(list(feed), dict(zip(labels, tensors, strict=True))))
    return runs


def _run_eagerly(paddle: Any, function: Callable[..., Any], feed: list[Tensor]) -> Run:
    results = function(paddle, *(paddle.to_tensor(x.numpy()) for x in feed))
    return Run(feed, {name: torch.from_numpy(y.numpy()) for name, y in results.items()})


@contextmanager
def _static(paddle: Any, model: Path) -> Iterator[Any]:
    """The mode in which Paddle handles `model`. It is process-wide, so it must be undone."""
    with ExitStack() as stack:
        if model.suffix == ".pdmodel":
            stack.enter_context(paddle.pir_utils.OldIrGuard())
        stack.enter_context(copied_block_arguments(paddle))
        paddle.enable_static()
        stack.callback(paddle.disable_static)
        # Paddle notes writes in place under the program's address, which a later one may get.
        recorder = importlib.import_module("paddle.jit.dy2static.parameter_recorder")
        stack.callback(lambda: recorder._global_inplace_map.params_dict.clear())
        stack.enter_context(paddle.static.scope_guard(paddle.static.Scope()))
        stack.enter_context(paddle.utils.unique_name.guard())
        yield paddle.static.Executor(paddle.CPUPlace())


def save_case(paddle: Any, case: PaddleCase, model: Path) -> list[str]:
    """Saves the case's program with random weights, and returns the names of its outputs."""
    with _static(paddle, model) as executor:
        program, startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(program, startup):
            inputs = [
                paddle.static.data(f"x{index}", _dims(x), str(x.dtype).removeprefix("torch."))
                for index, x in enumerate(case.inputs)
            ]
            built = case.build(paddle, *inputs)
        outputs = built if isinstance(built, Mapping) else {case.name: built}
        executor.run(startup)
        # Fresh biases are 0 and fresh norms the identity, which would hide a wrong rule.
        generator = np.random.default_rng(0)
        for parameter in program.global_block().all_parameters():
            held = paddle.static.global_scope().find_var(parameter.name).get_tensor()
            if len(shape := parameter.shape) > 1:
                values = generator.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
            else:
                values = generator.uniform(0.5, 1.5, shape)
            held.set(values.astype(np.array(held).dtype), paddle.CPUPlace())
        prefix = str(model.with_suffix(""))
        paddle.static.save_inference_model(
            prefix, inputs, list(outputs.values()), executor, program=program
        )
    return list(outputs)


def _dims(x: Tensor | Input) -> list[int]:
    if isinstance(x, Tensor):
        return list(x.shape)
    return [low if low == high else -1 for low, high in zip(x.min, x.max, strict=True)]


def _feeds(inputs: Sequence[Tensor | Input]) -> list[list[Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def sample(x: Tensor | Input, corner: str) -> Tensor:
        if isinstance(x, Tensor):
            return x
        values = torch.randn(getattr(x, corner), generator=generator)
        return (values if x.dtype.is_floating_point else values * 10).to(x.dtype)

    is_dynamic = any(isinstance(x, Input) for x in inputs)
    corners = ("min", "opt", "max") if is_dynamic else ("opt",)
    return [[sample(x, corner) for x in inputs] for corner in corners]
