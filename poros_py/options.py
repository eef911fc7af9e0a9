"""The options of a compilation, checked."""

import contextlib
import dataclasses
import functools
import logging
import numbers
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.runtime.device import usable_gpu

PRECISIONS = (None, "auto", "fp32", "tf32", "fp16", "bf16")
EXECUTORS = ("auto", "gpu", "simulator")
EXECUTOR_VARIABLE = "POROS_EXECUTOR"


@dataclass(frozen=True)
class Options:
    """What a compile was asked for. Every way in makes it with `Options.of`."""

    precision: str | None
    torch_ops: frozenset[str]
    device: torch.device
    """A GPU for real engines, or the CPU for the simulator."""
    fallback: bool = True
    keep_simulations: bool = False
    """Whether each real engine gets a simulation too, to compare it with or to inspect."""
    cuda_graphs: bool = True
    cache: bool = False
    tune: bool = False
    checks: bool = False
    tolerance: float | None = None
    """The relative L2 error that verification allows, in place of the precision's own."""
    accumulate_fp32: bool = False
    pins: bool = False
    """Whether the opt shape and `shapes` get pinned profiles."""
    shapes: Any = ()
    """As the user named them."""
    ladder: bool = True
    workspace_bytes: int | None = None
    min_ops: int | None = None
    """The fewest that an engine may have, in place of the default rule."""
    describes_layers: bool = False
    binds_weights: bool = True
    """Whether large true-float32 weights are inputs of the engines, and not in their plans."""
    repro_dir: str | os.PathLike[str] | None = None

    @staticmethod
    def of(
        near: torch.device | None = None,
        *,
        precision: str | None = None,
        torch_ops: Iterable[Any] = (),
        executor: str = "auto",
        device: Any = None,
        **others: Any,
    ) -> "Options":
        """Checks what the user gave. `near` is where the model is, `device` a GPU they named."""
        if precision not in PRECISIONS:
            raise PorosError(f"precision is {precision!r}; give one of {PRECISIONS}")
        ops, chosen = _op_names(torch_ops), executor_device(executor, near, device)
        options = Options(precision, ops, chosen, **others)
        if options.tune and options.executor != "gpu":
            raise PorosError("tuning times real engines, so it needs a GPU; leave it out")
        if not isinstance(options.repro_dir, str | os.PathLike | None):
            raise PorosError(f"repro_dir is {options.repro_dir!r}; give the path of a folder")
        for name in ("accumulate_fp32", "ladder"):
            if not isinstance(value := getattr(options, name), bool):
                raise PorosError(f"{name} is {value!r}; give True or False")
        return dataclasses.replace(options, tolerance=_tolerance(options.tolerance))

    def check_verification(self, verify: bool) -> None:
        """Raises if verification is off, and an option needs it."""
        if not verify and (self.precision == "auto" or self.tolerance is not None):
            asked = 'precision="auto"' if self.precision == "auto" else "a tolerance"
            raise PorosError(f"{asked} needs verification; leave out verify=False")

    @property
    def simulates(self) -> bool:
        return self.keep_simulations or self.executor == "simulator"

    @property
    def executor(self) -> str:
        return "gpu" if self.device.type == "cuda" else "simulator"

    @property
    def exact_float32(self) -> bool:
        return self.precision != "tf32"


def executor_device(executor: str, near: torch.device | None, asked: Any = None) -> torch.device:
    """The device that engines run on. `asked` is the GPU that the user named, if any."""
    preferred = near or torch.device("cpu")
    if asked is not None:
        preferred = _gpu_named(asked)
    if executor == "auto":
        executor = os.environ.get(EXECUTOR_VARIABLE) or executor
    if executor not in EXECUTORS:
        raise PorosError(f"executor is {executor!r}; give one of {EXECUTORS}")
    if executor == "gpu" or (executor == "auto" and torch.cuda.is_available()):
        return usable_gpu(preferred)
    if executor == "auto":
        _say_simulated()
    return torch.device("cpu")


def _tolerance(given: Any) -> float | None:
    if given is None:
        return None
    if not isinstance(given, numbers.Real) or not 0 < float(given) < 1:
        raise PorosError(
            f"tolerance is {given!r}; give a relative error between 0 and 1, such as 1e-3"
        )
    return float(given)


def _gpu_named(name: Any) -> torch.device:
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
        if device.type == "cuda":
            return device
    raise PorosError(f"device is {name!r}; name a GPU, such as 'cuda:0'")


@functools.cache
def _say_simulated() -> None:
    logging.getLogger("poros_py").warning(
        "poros_py: no GPU was found, so engines are built but their results are simulated"
    )


def _op_names(ops: Iterable[Any]) -> frozenset[str]:
    """Each op as "aten.relu" or "aten.relu.default", however it was written."""
    if isinstance(ops, str) or not isinstance(ops, Iterable) or callable(ops):
        ops = [ops]
    return frozenset(map(_op_name, ops))


def _op_name(op: Any) -> str:
    name = str(op).removeprefix("torch.ops.").replace("::", ".")
    name = name if "." in name else f"aten.{name}"
    if not name.startswith("pd_op."):
        try:
            functools.reduce(getattr, name.split("."), torch.ops)
        except (AttributeError, RuntimeError):
            raise PorosError(
                f"torch_ops has {op!r}, which is no op; name one as in 'aten.relu'"
            ) from None
    return name
