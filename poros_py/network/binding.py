"""The one import of TensorRT, and what differs between TensorRT-RTX and TensorRT."""

import importlib
import logging
import os
import re
import threading
from typing import Any

import torch

from poros_py.errors import PorosError, first_line
from poros_py.replay import runtime_config_of
from poros_py.requirements import rtx_command, version_of

_PACKAGES = ("tensorrt_rtx", "tensorrt")


def _import_tensorrt() -> Any:
    package = os.environ.get("POROS_TENSORRT", _PACKAGES[0])
    if package not in _PACKAGES:
        raise PorosError(f"POROS_TENSORRT is {package!r}; set it to one of {', '.join(_PACKAGES)}")
    try:
        return importlib.import_module(package)
    except (ImportError, OSError) as error:
        command = rtx_command(torch.version.cuda)
        if package == "tensorrt":
            command = f"pip install tensorrt-cu{version_of(torch.version.cuda or '13')[0]}"
        raise PorosError(
            f"TensorRT cannot be imported ({first_line(error)}); run: {command}"
        ) from error


trt = _import_tensorrt()
IS_RTX = trt.__name__ == "tensorrt_rtx"

Activation = trt.ActivationType
Elementwise = trt.ElementWiseOperation
Reduction = trt.ReduceOperation
Unary = trt.UnaryOperation

TRT_DTYPES: dict[torch.dtype, Any] = {
    torch.float32: trt.DataType.FLOAT,
    torch.float16: trt.DataType.HALF,
    torch.bfloat16: trt.DataType.BF16,
    torch.int64: trt.DataType.INT64,
    torch.int32: trt.DataType.INT32,
    torch.int8: trt.DataType.INT8,
    torch.uint8: trt.DataType.UINT8,
    torch.bool: trt.DataType.BOOL,
}
TORCH_DTYPES: dict[Any, torch.dtype] = {theirs: ours for ours, theirs in TRT_DTYPES.items()}


class _Logger(trt.ILogger):  # type: ignore[misc,name-defined]
    """Keeps each thread's errors, since TensorRT answers a failure with no more than None."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._own = threading.local()
        self._from_tensorrts_threads: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            errors = getattr(self._own, "errors", self._from_tensorrts_threads)
            errors[7:] = [message]
        elif severity == trt.ILogger.Severity.WARNING:
            log_warning(message)

    def take_errors(self) -> str:
        """This thread's first errors since its last call, on one line."""
        errors, self._own.errors = getattr(self._own, "errors", []), []
        others, self._from_tensorrts_threads = self._from_tensorrts_threads, []
        return one_line([*errors, *others])


def log_warning(message: str) -> None:
    if "scale factors are not set" not in message:  # Reading a resize layer back causes that one.
        tensorrt_log.warning("%s", message)


def one_line(errors: list[str]) -> str:
    """The first errors. A builder that sees no GPU also says so, which is never the cause."""
    causes = [each for each in errors if not re.search(r"cudaError (35|100):", each)] or errors
    return " ".join(" ".join(causes[:2]).split())[:600]


tensorrt_log = logging.getLogger("tensorrt")
tensorrt_log.addHandler(logging.NullHandler())  # Shown only where the user has set up logging.
LOGGER = _Logger()


class ContextFactory:
    """Makes an engine's execution contexts, which share the kernels that RTX compiles for them.

    `cache` is one that another factory has done with. It takes the place of the saved `kernels`.
    """

    def __init__(self, engine: Any, kernels: bytes | None, cache: Any) -> None:
        self._settings: list[Any] = [trt.ExecutionContextAllocationStrategy.USER_MANAGED]
        self.cache = cache
        if IS_RTX:
            self._settings = [runtime_config_of(trt, engine, each) for each in (False, True)]
            if cache is None:
                self.cache = self._settings[0].create_runtime_cache()
                if kernels and not self.cache.deserialize(kernels):
                    self.cache.reset()  # They are for another driver.
                LOGGER.take_errors()
            for config in self._settings:
                config.set_runtime_cache(self.cache)
        self._engine = engine  # Set last, so that it is released last.

    def create(self, specializes: bool = False) -> Any:
        """A new context, or None if that fails. The caller provides the scratch memory.

        One that specializes compiles kernels for each shape that it meets, which only RTX can.
        """
        return self._engine.create_execution_context(self._settings[-1 if specializes else 0])

    def kernels(self) -> bytes:
        return b"" if self.cache is None else bytes(self.cache.serialize() or b"")
