"""The module that `compile` and `load` return."""

import contextlib
import dataclasses
import io
import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from poros_py.assembly.exporting import sole_plan
from poros_py.assembly.weights import with_weights
from poros_py.building import Build
from poros_py.errors import PorosError
from poros_py.files import replacing
from poros_py.network.registry import load_entry_points
from poros_py.options import executor_device
from poros_py.runtime.heap import trim_heap
from poros_py.saving.document import Saved, read_model, write_model

log = logging.getLogger("poros_py")


class CompiledModel(torch.nn.Module):
    """Is called as its source is. Results are on the device of the inputs, and are the caller's."""

    def __init__(self, build: Build) -> None:
        super().__init__()
        self.training = False
        self._adopt(build)

    def _adopt(self, build: Build) -> None:
        self.report = build.report()
        self._build = build
        self._dispatcher = build.dispatcher()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `poros.load` reads. A failed or killed write leaves the old file."""
        with _writing(Path(path).expanduser()) as file:
            self._write(file)

    def export_plan(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Writes the plan of a model that is one engine, and its tensors' names to `path`.json."""
        plan, description = sole_plan(self._build.recipe, self._build.assemblies)
        path = Path(path).expanduser()
        with _writing(path.with_name(f"{path.name}.json")) as names, _writing(path) as file:
            names.write(json.dumps(description, indent=2).encode())
            names.flush()
            file.write(plan)
        return description

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Takes new values for some or all of the weights, by their names in the source.

        The graph and the kernels are reused. Calls meanwhile, and after an error, get the old ones.
        """
        old = self._build
        build = Build(with_weights(old.recipe, weights, old.states), old.artifacts())
        build.verify_what_is_new()
        self._adopt(build)
        trim_heap()

    def extra_repr(self) -> str:
        report = self.report
        return f"{report.model}, engines={len(report.engines)}, fallbacks={len(report.fallbacks)}"

    def _write(self, file: BinaryIO) -> None:
        build = self._build
        write_model(file, Saved(build.recipe, build.artifacts(), *build.shortcuts()), build.states)

    def __reduce__(self) -> tuple[Any, ...]:
        self._write(file := io.BytesIO())
        return _copy, (file.getvalue(), self._build.options.device)


def _copy(data: bytes, device: torch.device) -> CompiledModel:
    return _restored(read_model(io.BytesIO(data), "a copy", device), "a copy", True, False)


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    executor: str = "auto",
    verify: bool = True,
    cache: bool = True,
) -> CompiledModel:
    """Reads a model that `save` wrote. The file holds plans, which are code: it must be trusted.

    Args:
        path: The file.
        device: The GPU to run on. The default is the current one.
        executor: "gpu", "simulator", or "auto" for the GPU where there is one.
        verify: Whether engines that are new, or new to this GPU, are compared with the saved graph.
        cache: Whether to use the cache on disk for what the file lacks.
    """
    path, chosen = Path(path).expanduser(), executor_device(executor, torch.device("cpu"), device)
    load_entry_points()  # They may define ops.
    try:
        with path.open("rb") as file:
            saved = read_model(file, path, chosen)
    except OSError as error:
        raise PorosError(f"{path} cannot be read ({error.strerror}); give a saved model") from error
    return _restored(saved, path, verify, cache)


def _restored(saved: Saved, name: str | Path, verify: bool, cache: bool) -> CompiledModel:
    options = dataclasses.replace(saved.recipe.options, cache=cache)
    build = Build(
        dataclasses.replace(saved.recipe, options=options), saved.engines, saved.shortcuts
    )
    if any(
        not each.keys or saved.engines.get(each.keys.plan) is not each.plan.data
        for each in build.engines
    ):
        log.warning(
            "poros_py: the plans in %s are for another TensorRT, GPU or set of converters, "
            "so they were rebuilt from its graph; save it again to keep them",
            name,
        )
    if verify:
        build.verify_what_is_new()
    trim_heap()
    return CompiledModel(build)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    try:
        with replacing(path) as file:
            yield file
    except OSError as error:
        raise PorosError(
            f"{path} cannot be written ({error.strerror}); what was there is unchanged"
        ) from error
