"""A real TensorRT engine, called with torch tensors on the caller's stream."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from poros_py.errors import BuildError, PorosError
from poros_py.network.binding import LOGGER, TORCH_DTYPES, create_context, trt
from poros_py.network.plan import Plan

ALIGNMENT = 256
"""Bytes to which TensorRT wants each address aligned."""


@functools.cache
def _runtime() -> Any:
    return trt.Runtime(LOGGER)


class GpuEngine:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._device = device
        with torch.cuda.device(device):
            LOGGER.take_errors()
            self._engine = _runtime().deserialize_cuda_engine(plan.data)
            if self._engine is None:
                raise PorosError(
                    f"TensorRT {trt.__version__} cannot load an engine on "
                    f"{torch.cuda.get_device_name(device)} ({LOGGER.take_errors()}); "
                    "run `poros doctor`"
                )
            self._context = create_context(self._engine)
        if self._context is None:
            raise BuildError(f"TensorRT fails to create its context: {LOGGER.take_errors()}")
        self._dtypes = [TORCH_DTYPES[self._engine.get_tensor_dtype(name)] for name in plan.outputs]
        self._lock = threading.Lock()
        self._input_shapes: list[torch.Size] | None = None
        self._output_shapes: list[tuple[int, ...]] = []
        self._scratch_bytes = 0
        self._stream: torch.cuda.Stream | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuEngine, (self._plan, self._device)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        context, device = self._context, self._device
        inputs = [_dense(tensor, device) for tensor in inputs]
        with self._lock, torch.cuda.device(device):
            self._set_shapes([tensor.shape for tensor in inputs])
            outputs = [
                torch.empty(shape, dtype=dtype, device=device)
                for shape, dtype in zip(self._output_shapes, self._dtypes, strict=True)
            ]
            # PyTorch's allocator orders reuse by stream, so every engine shares this memory.
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=device)
            context.set_device_memory(scratch.data_ptr(), self._scratch_bytes)
            names = (*self._plan.inputs, *self._plan.outputs)
            for name, tensor in zip(names, (*inputs, *outputs), strict=True):
                # An empty tensor has no address, and TensorRT insists on one.
                context.set_tensor_address(name, tensor.data_ptr() or scratch.data_ptr())
            if not context.execute_async_v3(self._take_turn().cuda_stream):
                raise BuildError(f"TensorRT fails to run it: {LOGGER.take_errors()}")
        return outputs

    def _set_shapes(self, shapes: list[torch.Size]) -> None:
        if shapes == self._input_shapes:
            return
        if self._stream is not None and not torch.cuda.is_current_stream_capturing():
            self._stream.synchronize()  # A call that is still queued may read the context's sizes.
        context, self._input_shapes = self._context, None
        named = zip(self._plan.inputs, shapes, strict=True)
        try:
            if not all(context.set_input_shape(name, shape) for name, shape in named):
                raise ValueError
            self._output_shapes = [tuple(context.get_tensor_shape(n)) for n in self._plan.outputs]
        except (ValueError, RuntimeError):  # Also how a shape that cannot be inferred fails.
            raise PorosError(
                f"an engine cannot run on shapes {[tuple(shape) for shape in shapes]} "
                f"({LOGGER.take_errors()}); check that the source model can"
            ) from None
        self._scratch_bytes = max(context.update_device_memory_size_for_shapes(), ALIGNMENT)
        self._input_shapes = shapes

    def _take_turn(self) -> torch.cuda.Stream:
        """The caller's stream. A context runs one call at a time, so it waits for the last."""
        stream = torch.cuda.current_stream(self._device)
        if torch.cuda.is_current_stream_capturing():
            return stream
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream
        return stream


def _dense(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.to(device, memory_format=torch.contiguous_format, copy=True)
