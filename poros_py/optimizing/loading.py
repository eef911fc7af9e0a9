"""`poros.load`, for the files of both `compile` and `optimize`."""

from typing import Any, TypeVar, overload

import torch

from poros_py import compiled, progress
from poros_py.compiled import CompiledModel
from poros_py.runtime.heap import collect_before_serving
from poros_py.saving.opening import File

Model = TypeVar("Model")
Device = torch.device | str | int | None


@overload
def load(
    path: File,
    *,
    into: None = None,
    device: Device = None,
    executor: str = "auto",
    verify: bool = True,
    cache: bool = True,
) -> CompiledModel: ...


@overload
def load(
    path: File,
    *,
    into: Model,
    device: Device = None,
    executor: str = "auto",
    verify: bool = True,
    cache: bool = True,
) -> Model: ...


def load(
    path: File,
    *,
    into: Any = None,
    device: Device = None,
    executor: str = "auto",
    verify: bool = True,
    cache: bool = True,
) -> Any:
    """Reads a model that `save` wrote. The file holds plans, which are code: it must be trusted.

    Args:
        path: The file's path, or an open binary file, which is read to its end.
        into: For a file of `poros.optimize`, the model that was optimized. It is left unchanged,
            and the result is a copy of it. Another model or other weights are refused.
        device: The GPU to run on. The default is that of `into`, or else the current one.
        executor: "gpu", "simulator", or "auto" for the GPU where there is one.
        verify: Whether engines that are new, or new to this GPU, are compared with the saved graph.
        cache: Whether to use the cache on disk for what the file lacks.
    """
    options: dict[str, Any] = {"executor": executor, "verify": verify, "cache": cache}
    if into is None:
        model = compiled.load(path, device=device, **options)
    else:
        from poros_py.optimizing.optimized import load_into  # It takes seconds to import.

        with progress.shown():
            model = load_into(path, into, {"device": device, **options})
    collect_before_serving()
    return model
