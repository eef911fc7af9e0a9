"""A plan loaded on a GPU, and its execution contexts."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from poros_py.errors import BuildError, PorosError
from poros_py.network.binding import LOGGER, TORCH_DTYPES, ContextFactory, trt
from poros_py.program import EngineSpec, Plan
from poros_py.runtime.cuda import Stream

ALIGNMENT = 512
"""Bytes to which TensorRT wants each address aligned."""
Shapes = tuple[tuple[int, ...], ...]

_LOADING = threading.Lock()


class UnloadablePlan(PorosError):
    """TensorRT refuses a plan on this GPU."""


@functools.cache
def _runtime(device: torch.device) -> Any:
    return trt.Runtime(LOGGER)


def _fail(kind: type[PorosError], message: str) -> NoReturn:
    errors = LOGGER.take_errors()
    if "outofmemory" in errors.lower().replace(" ", "").replace("_", ""):
        raise torch.OutOfMemoryError(f"TensorRT is out of GPU memory: {errors}")
    raise kind(message.format(errors))


class LoadedPlan:
    """A deserialised engine, on the current device. `cache` is from an earlier load."""

    def __init__(self, spec: EngineSpec, plan: Plan, device: torch.device, cache: Any) -> None:
        self.spec = spec
        with _LOADING:
            LOGGER.take_errors()
            self.engine = _runtime(device).deserialize_cuda_engine(plan.data)
        if self.engine is None:
            gpu = torch.cuda.get_device_name(device)
            message = f"TensorRT {trt.__version__} cannot load an engine on {gpu}"
            _fail(UnloadablePlan, message + " ({}); run `poros doctor`")
        self.bound = {name: parts.value(device) for name, parts in spec.bound.items()}
        self.contexts = ContextFactory(self.engine, plan.kernels, cache)
        self.input_dtypes, self.output_dtypes = (
            [TORCH_DTYPES[self.engine.get_tensor_dtype(name)] for name in names]
            for names in (spec.inputs, spec.outputs)
        )
        self.profiles = {spec.shapes_at(sizes): index for index, sizes in enumerate(spec.pinned)}
        """The pinned profiles' indices."""
        self.stream = Stream()


class Context:
    """Runs one call at a time, at the shapes last set.

    One that is made for `fixed` shapes has their pinned profile, or else kernels specialized for
    them. Any other has the range's profile and its general kernels.
    """

    def __init__(self, loaded: LoadedPlan, fixed: Shapes | None = None) -> None:
        self._spec, profiles = loaded.spec, loaded.profiles
        self.raw = loaded.contexts.create(specializes=fixed is not None and fixed not in profiles)
        self._loaded = loaded  # Set after `raw`, so that the engine is released after it.
        if self.raw is None:
            _fail(BuildError, "TensorRT fails to create its context: {}")
        if profile := profiles.get(fixed or (), len(profiles)):
            if not self.raw.set_optimization_profile_async(profile, loaded.stream.handle):
                _fail(BuildError, "TensorRT fails to select an optimization profile: {}")
            loaded.stream.wait()
        for name, weight in loaded.bound.items():
            self.raw.set_tensor_address(name, weight.data_ptr())
        self.shapes: Shapes | None = None
        self.outputs: list[tuple[tuple[int, ...], torch.dtype]] = []
        self.scratch_bytes = 0
        self.changes_of_shape = 0
        if fixed is not None:
            self.set_shapes(fixed)

    def set_shapes(self, shapes: Shapes) -> None:
        raw, spec, self.shapes = self.raw, self._spec, None
        try:
            if not all(map(raw.set_input_shape, spec.inputs, shapes)):
                raise ValueError
            results = [tuple(raw.get_tensor_shape(name)) for name in spec.outputs]
        except (ValueError, RuntimeError):  # Also how a shape that cannot be inferred fails.
            raise PorosError(
                f"an engine cannot run on shapes {list(map(tuple, shapes))} "
                f"({LOGGER.take_errors()}); check that the source model can"
            ) from None
        self.outputs = list(zip(results, self._loaded.output_dtypes, strict=True))
        self.scratch_bytes = max(raw.update_device_memory_size_for_shapes(), ALIGNMENT)
        self.shapes = shapes
        self.changes_of_shape += 1

    def enqueue(self, tensors: Sequence[torch.Tensor], scratch: torch.Tensor, stream: int) -> None:
        """Enqueues a call on the inputs and then the outputs, each dense and aligned."""
        if not stream:  # On the default stream, TensorRT makes the host wait.
            with self._loaded.stream.in_place_of(stream) as ours:
                return self.enqueue(tensors, scratch, ours)
        raw, spec = self.raw, self._spec
        raw.set_device_memory(scratch.data_ptr(), self.scratch_bytes)
        for name, tensor in zip((*spec.inputs, *spec.outputs), tensors, strict=True):
            # An empty tensor has no address, and TensorRT insists on one.
            raw.set_tensor_address(name, tensor.data_ptr() or scratch.data_ptr())
        if not raw.execute_async_v3(stream):
            _fail(BuildError, "TensorRT fails to run it: {}")
        return None

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        device: torch.device,
        stream: int,
        fill: int | None = None,
    ) -> list[torch.Tensor]:
        """Enqueues a call on memory from PyTorch's allocator, which the stream's engines share.

        `fill` is the byte that the scratch memory is to hold at first.
        """
        inputs = [_dense(tensor, device) for tensor in inputs]
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.outputs]
        scratch = torch.empty(self.scratch_bytes, dtype=torch.uint8, device=device)
        if fill is not None:
            scratch.fill_(fill)
        self.enqueue((*inputs, *outputs), scratch, stream)
        return outputs

    def is_capturable(self, stream: int) -> bool:
        """Asks the context, as the builder flag that ensures it has USER_ALLOCATION_FAILS."""
        return not hasattr(self.raw, "is_stream_capturable") or self.raw.is_stream_capturable(
            stream
        )


def is_plain(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether the bytes at its address on the device are its values, in order."""
    is_own = type(tensor) is torch.Tensor and not tensor.is_neg()
    return is_own and tensor.device == device and tensor.is_contiguous()


def _dense(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if is_plain(tensor, device) and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.to(device, memory_format=torch.contiguous_format, copy=True)
