"""One set of inputs, what the source model makes of them, and how a route compares."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from poros_py.capture.state import preserved
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.symbols import Sizes
from poros_py.graph.torch_private import pytree, true_float32, without_cudnn, without_traced_tf32
from poros_py.graph.types import all_nodes, is_random, tensor_types
from poros_py.graph.variant import Variant
from poros_py.runtime.route import Route
from poros_py.verification.samples import describe, sample_inputs, sizes_to_try

_WRITE = torch.ops.aten.copy_.default
_MAX_ELEMENTS_WITHOUT_CUDNN = 2**23
"""Of one sample. PyTorch's own convolution copies it once for each tap."""


class SourceFails(PorosError):
    """The oracle cannot run on the samples."""


def trials_for(request: CompileInputs, variant: Variant) -> list["Trial"]:
    return [Trial(request, variant, sizes) for sizes in sizes_to_try(variant)]


class Trial:
    def __init__(self, request: CompileInputs, variant: Variant, sizes: Sizes) -> None:
        source, signature, device = request.source, request.signature, request.device
        samples = sample_inputs(signature, request.given, sizes)
        self.inputs = list(map(torch.Tensor.to, samples, request.input_devices))
        self.sizes = sizes
        self.is_extra = False
        """Whether it has other values than the examples. The report leaves such trials out."""
        self.is_random = any(map(is_random, all_nodes(variant.graph)))
        self._device = device
        self._is_stateful = bool(variant.written)
        self._writes = bool(variant.graph.find_nodes(op="call_function", target=_WRITE))

        def call(tensors: list[torch.Tensor]) -> Any:
            args, kwargs = signature.arguments(tensors)
            may_hold_tf32 = source.framework == "TorchScript" and device.type == "cuda"
            with without_traced_tf32() if may_hold_tf32 else contextlib.nullcontext():
                return source.reference(*args, **kwargs)

        try:
            with (
                preserved(source.traceable, variant.written),
                _quick_kernels(variant, sizes),
                true_float32(),
            ):
                self.expected = self._observe(call)
        except PorosError:
            raise
        except Exception as error:
            raise SourceFails(
                f"{source.name} itself fails on sample inputs ({describe(self.inputs)}): "
                f"{type(error).__name__}: {first_line(error)}; give valid values as "
                "poros.Input(example=...), narrow the range, or pass verify=False"
            ) from error

    def actual(self, route: Route, states: Iterable[torch.Tensor]) -> Any:
        with preserved(torch.nn.Module(), states):
            return self._observe(lambda tensors: route(tensors, self.sizes, self._device))

    def _observe(self, call: Callable[[list[torch.Tensor]], Any]) -> Any:
        """The result and, where the model writes, the inputs after it and a second result."""
        tensors = [tensor.clone() for tensor in self.inputs]
        with torch.no_grad(), self._leaving_the_seed():
            result = call(tensors)
            if not self._writes:
                return result
            observed = {"result": _snapshot(result), "inputs afterwards": _snapshot(tensors)}
            if self._is_stateful:
                observed["second call"] = _snapshot(call([each.clone() for each in self.inputs]))
        return observed

    @contextlib.contextmanager
    def _leaving_the_seed(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus, enabled=self.is_random):
            yield


def _quick_kernels(variant: Variant, sizes: Sizes) -> contextlib.AbstractContextManager[None]:
    """cuDNN takes seconds to compile its kernels, which one call does not repay."""
    types = {each for node in all_nodes(variant.graph) for each in tensor_types(node)}
    is_small = all(
        each.symbols <= sizes.keys()
        and math.prod(each.shape_at(sizes)[1:]) <= _MAX_ELEMENTS_WITHOUT_CUDNN
        for each in types
    )
    return without_cudnn() if is_small else contextlib.nullcontext()


def _snapshot(result: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, result)
