"""The module that `compile` and `load` return."""

import dataclasses
import io
import json
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from poros_py import progress
from poros_py.builder.keys import Keys
from poros_py.capture.captured_model import CapturedModel
from poros_py.capture.new_weights import with_weights
from poros_py.compiler import Compilation
from poros_py.errors import PorosError
from poros_py.graph.torch_private import is_traced
from poros_py.network.registry import load_entry_points
from poros_py.options import executor_device
from poros_py.reporting import report_of
from poros_py.runtime.dispatch import Dispatcher
from poros_py.runtime.engine import Engine
from poros_py.runtime.heap import trim_heap
from poros_py.saving.document import Saved, read_model, write_model
from poros_py.saving.exporting import self_contained, sole_plan
from poros_py.saving.opening import File, reading, writing
from poros_py.traffic import with_traffic
from poros_py.verification.verifier import TOLERANCES

log = logging.getLogger("poros_py")


class CompiledModel(torch.nn.Module):
    """A compiled model, which is called as its source is.

    Results are on the device of the inputs, and are the caller's.
    """

    def __init__(self, compilation: Compilation) -> None:
        super().__init__()
        self.training = False
        self._adopt(compilation)

    def _adopt(self, compilation: Compilation) -> None:
        """Keeps what calls need, and neither the source nor the builder."""
        captured, executables = compilation.captured, compilation.executables
        self.report = report_of(captured, executables, compilation.seconds)
        self._captured, self._executables, self._states = captured, executables, compilation.states
        self._dispatcher = Dispatcher(captured.signature, executables, captured.home)

    @property
    def _engines(self) -> list[Engine]:
        return [engine for each in self._executables for engine in each.engines]

    def _artifacts(self) -> dict[str, Any]:
        return {key: data for engine in self._engines for key, data in engine.artifacts().items()}

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._dispatcher.__call__)(*args, **kwargs)
        # A trace would hold the engines' output buffers, and nothing that fills them.
        if is_traced() and self._engines:
            raise PorosError(
                f"{self.report.model} is compiled already, and a trace cannot hold its engines; "
                "trace its source instead, or deploy it with save and poros.load"
            )
        return self._dispatcher(*args, **kwargs)

    def reset_state(self) -> None:
        """Puts what the model keeps between calls back to what it was when it was compiled."""
        _assign(self._states, {id(first): first for first in self._captured.states})

    def save(self, path: File) -> None:
        """Writes one file that `poros.load` reads, to a path or to an open binary file.

        At a path, a failed or killed write leaves the old file.
        """
        with writing(path) as file:
            self._write(file)

    def export_plan(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the plan of a model that is one engine, and its tensors' names to `path`.json."""
        if not isinstance(path, str | os.PathLike):
            raise PorosError(
                f"export_plan writes two files; give a path, not a {type(path).__name__}"
            )
        captured, executables = self._captured, self._executables
        if whole := self_contained(captured, executables):
            executables = Compilation(whole).finish(TOLERANCES).executables
        plan, description = sole_plan(captured, executables)
        path = Path(path).expanduser()
        with writing(path.with_name(f"{path.name}.json")) as names, writing(path) as file:
            names.write(json.dumps(description, indent=2).encode())
            names.flush()
            file.write(plan)
        return description

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes new values for some or all of the weights, by their names in the source.

        The graph and the kernels are reused. Calls meanwhile, and after an error, get the old ones.
        State goes on from where it is. State that is named gets the value, and is reset to it too.
        """
        self._take(self._rebuilt(with_weights(self._captured, weights)))
        trim_heap()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # With strict=False, PyTorch would pass over them without a word.
        if any(name.startswith(prefix) for name in state_dict):
            log.warning(
                "poros_py: load_state_dict does not change the compiled %s; use its load_weights",
                self.report.model,
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def warm_up(self, calls: Iterable[Any]) -> None:
        """Makes the dynamic shapes of some typical calls fast. `save` keeps the result.

        A shape with a twentieth of the calls gets a pinned profile, and the next commonest get
        specialized kernels. All are verified. The model is not run, so its state does not change.

        Args:
            calls: For each call a tensor, a tuple of arguments, or a dict of keyword arguments.
        """
        old = self._captured
        captured = with_traffic(old, calls)
        if captured.overrides == old.overrides:
            return
        # Specialized kernels have no keys of their own that could show them to be new.
        verified = None if old.verified is None else frozenset[str]()
        compilation = self._rebuilt(dataclasses.replace(captured, verified=verified))
        if notes := [x.profiles.note for x in compilation.captured.overrides if x.profiles.note]:
            log.warning("poros_py: the model stays as it was before warm_up. %s", notes[0])
        else:
            compilation.captured = dataclasses.replace(compilation.captured, examples=old.examples)
            self._take(compilation)
        del compilation
        trim_heap()

    def _rebuilt(self, captured: CapturedModel) -> Compilation:
        with progress.shown():
            return Compilation(captured, known=self._artifacts()).finish(TOLERANCES)

    def _take(self, compilation: Compilation) -> None:
        _assign(compilation.states, self._states)
        self._adopt(compilation)

    def extra_repr(self) -> str:
        report = self.report
        return f"{report.model}, engines={len(report.engines)}, fallbacks={len(report.fallbacks)}"

    def _write(self, file: BinaryIO) -> None:
        programs = {
            index: (each.program, [Keys(x.plan.key, x.plan.kernels_key) for x in each.engines])
            for index, each in enumerate(self._executables)
        }
        write_model(file, Saved(self._captured, self._artifacts(), programs, self._states))

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(file := io.BytesIO())
        return _copy, (file.getvalue(), self._captured.options.device)


def _assign(states: Mapping[int, torch.Tensor], values: Mapping[int, torch.Tensor]) -> None:
    """Gives each live tensor of state the value with its key, if there is one."""
    for key in states.keys() & values.keys():
        with torch.inference_mode(states[key].is_inference()):
            states[key].copy_(values[key])


def _copy(data: bytes, device: torch.device) -> CompiledModel:
    return _restored(read_model(io.BytesIO(data), "a copy", device), "a copy", True, False)


def load(
    path: File,
    *,
    device: torch.device | str | int | None = None,
    executor: str = "auto",
    verify: bool = True,
    cache: bool = True,
) -> CompiledModel:
    """Reads a file of `CompiledModel.save`. `poros.load` describes the arguments."""
    chosen = executor_device(executor, None, device)
    load_entry_points()  # They may define ops.
    with reading(path) as (file, name):
        saved = read_model(file, name, chosen)
    return _restored(saved, name, verify, cache)


def _restored(saved: Saved, name: str | Path, verify: bool, cache: bool) -> CompiledModel:
    options = dataclasses.replace(saved.captured.options, cache=cache)
    captured = dataclasses.replace(saved.captured, options=options)
    with progress.shown():
        compilation = Compilation(captured, None, saved.engines, saved.programs)
        plans = [engine.plan for each in compilation.executables for engine in each.engines]
        if any(saved.engines.get(plan.key) is not plan.data for plan in plans):
            log.warning(
                "poros_py: the plans in %s are for another TensorRT, GPU or set of converters, "
                "so they were rebuilt from its graph; save it again to keep them",
                name,
            )
        model = CompiledModel(compilation.finish(TOLERANCES if verify else None))
    _assign(compilation.states, saved.states)
    del compilation, plans
    trim_heap()
    return model
