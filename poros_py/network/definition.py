"""The bookkeeping of a TensorRT network: inputs, constants, layer names and checks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import sympy
import torch

from poros_py.errors import PorosError, Unsupported
from poros_py.graph.symbols import Range, Ranges, Sizes, size_symbol
from poros_py.graph.types import TensorType, dtype_name
from poros_py.network.binding import LOGGER, TORCH_DTYPES, TRT_DTYPES, trt
from poros_py.network.epilogues import Epilogues
from poros_py.network.fused_reductions import FusedReductions
from poros_py.network.interface import Layers
from poros_py.network.row_order import RowOrder
from poros_py.network.size import Size, SizeLike
from poros_py.network.size_layers import SizeLayers
from poros_py.network.tensor import Operand, Tensor
from poros_py.network.weight_parts import WeightParts

MAX_RANK = 8
MIN_BOUND = 2**16
"""Elements. A smaller weight stays in the plan."""
MAX_VOLUME = 2**31 - 1


@functools.cache
def builder() -> Any:
    try:
        return trt.Builder(LOGGER)
    except TypeError as error:  # What the binding makes of a null builder.
        raise PorosError(
            f"TensorRT cannot start ({LOGGER.take_errors()}); run `poros doctor`"
        ) from error


class Definition:
    """A network under construction.

    With `checked`, TensorRT is asked about each layer, which is too slow for a large network. With
    `bound_from`, large true-float32 weights become inputs: a matmul's from that many elements on.
    """

    def __init__(
        self, ranges: Ranges, *, exact_float32: bool, checked: bool, bound_from: int | None = None
    ) -> None:
        LOGGER.take_errors()
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.raw = builder().create_network(strongly_typed)
        """TensorRT's own `INetworkDefinition`. Pass a layer added to it to `wrap`."""
        self.ranges: dict[sympy.Symbol, Range] = dict(ranges)
        self.pinned: Sequence[Sizes] = ()
        """The sizes that get a static engine's kernels, in a pinned profile or as a warm shape."""
        self.exact_float32 = exact_float32
        self.accumulates_fp32 = False
        """Whether the op being converted is to accumulate its fp16 matmuls in float32."""
        self.has_loop = False
        self.split_operands: dict[tuple[str | int, ...], Tensor] = {}
        """What the last float32 matmul of each operand read."""
        self.inputs: list[Tensor] = []
        self.weights: dict[int, torch.Tensor] = {}
        """Each constant by its layer's index. TensorRT holds only pointers to them."""
        self.bound: dict[str, WeightParts] = {}
        """The weights that are inputs of the engine, by their names."""
        self._bound_from = bound_from
        self.results: list[Tensor | None] = []
        """The dtype and shape of each result of the op being converted; None if it is unused."""
        self.node_name = "network"
        self._checked = checked
        self.reductions = FusedReductions()
        self.row_order = RowOrder()
        self.epilogues = Epilogues()
        self._names: dict[sympy.Expr, str] = {}
        self._self = cast(Layers[Tensor], self)  # `Network` adds the methods that it lacks.
        self.sizes = SizeLayers(self._self)

    @property
    def result(self) -> Tensor:
        """The dtype and shape that the op being converted must return, or first return."""
        return next(result for result in self.results if result is not None)

    @contextlib.contextmanager
    def true_float32(self) -> Iterator[None]:
        """Makes the float32 matmuls that are added meanwhile exact, whatever the precision."""
        before, self.exact_float32 = self.exact_float32, True
        try:
            yield
        finally:
            self.exact_float32 = before

    def describe(self, type: TensorType, raw: Any = None) -> Tensor:
        return Tensor(self._self, type.dtype, [Size(dim, self.ranges) for dim in type.shape], raw)

    def input(self, type: TensorType) -> Tensor:
        dims = [dim if isinstance(dim, int) else -1 for dim in type.shape]
        _check_rank(len(dims))
        raw = self.raw.add_input(f"input{len(self.inputs)}", trt_dtype(type.dtype), dims)
        if raw is None:
            raise Unsupported(f"TensorRT refuses an input of {type}: {LOGGER.take_errors()}")
        for axis, dim in enumerate(type.shape):
            if not isinstance(dim, int):  # Else TensorRT allows for either broadcasting the other.
                raw.set_dimension_name(axis, self._names.setdefault(dim, f"n{len(self._names)}"))
        self.inputs.append(self.describe(type, raw))
        self.sizes.learn(self.inputs[-1])
        return self.inputs[-1]

    def output(self, tensor: Tensor) -> None:
        # An input cannot be an output, nor one tensor two outputs.
        raw = self.add("identity", tensor, shape=tensor.shape).raw
        raw.name = f"output{self.raw.num_outputs}"
        self.raw.mark_output(raw)

    def constant(self, value: Any, dtype: torch.dtype | None = None) -> Tensor:
        """A constant from a `torch.Tensor`, a number or a nested list."""
        data = torch.as_tensor(value, dtype=dtype, device="cpu")
        return Tensor(self._self, data.dtype, data.shape, value=data)

    def weight(self, parts: WeightParts) -> Tensor:
        """Parts of a weight: an input that the runtime computes once, or a constant if small."""
        least = max(self._bound_from or 0, MIN_BOUND) if "high" in parts.names else MIN_BOUND
        if self._bound_from is None or parts.source.numel() < least:
            return self.constant(parts.value(torch.device("cpu")))
        self.bound[name := f"weight{len(self.bound)}"] = parts
        raw = self.raw.add_input(name, trt_dtype(torch.float32), parts.shape)
        return Tensor(self._self, torch.float32, parts.shape, raw)

    def tensor(self, operand: Operand) -> Tensor:
        """Any operand as a tensor. A number or a size keeps its rank in type promotion."""
        if isinstance(operand, Tensor | torch.Tensor):
            return operand if isinstance(operand, Tensor) else self.constant(operand)
        if isinstance(operand, Size):
            return self.number(operand.expr)
        return self.number(operand)

    def number(self, value: Any) -> Tensor:
        if isinstance(value, complex):
            raise Unsupported("TensorRT has no complex numbers")
        if isinstance(value, sympy.Basic):
            computed = self.sizes.number(value)
            return Tensor(self._self, computed.dtype, (), computed.raw, is_number=True)
        data = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        return Tensor(self._self, data.dtype, (), value=data, is_number=True)

    def constant_layer(self, value: torch.Tensor) -> Any:
        if value.numel() == 0:
            raise Unsupported("an operand is empty")
        _check_rank(value.ndim)
        dtype = trt_dtype(value.dtype)
        data = self.weights[self.raw.num_layers] = value.contiguous()
        weights = trt.Weights(dtype, data.data_ptr(), data.numel())
        return self._named(self.raw.add_constant(list(data.shape), weights), "constant").get_output(
            0
        )

    def add(
        self,
        kind: str,
        *args: Any,
        shape: Sequence[SizeLike] | None = None,
        dtype: torch.dtype | None = None,
        inputs: Mapping[int, Tensor] | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Calls `add_<kind>`, sets the layer's attributes and further inputs, and wraps its result.

        The dtype defaults to the first tensor's. Give the shape where you know it; else TensorRT
        is asked, and the sizes that it leaves open have no known bounds.
        """
        if order := attributes.get("first_transpose"):
            args = (self.row_order.transposable(args[0], order),)
        layer = self.layer(kind, *args, inputs=inputs, **attributes)
        dtype = dtype or next((arg.dtype for arg in args if isinstance(arg, Tensor)), None)
        result = self.wrap(layer, shape=shape, dtype=dtype)
        self.row_order.note(kind, args, result)
        self.epilogues.note(kind, args, result)
        return result

    def layer(
        self, kind: str, *args: Any, inputs: Mapping[int, Tensor] | None = None, **attributes: Any
    ) -> Any:
        """Adds a layer as `add` does, and returns the layer: for one with several results."""
        further = {slot: tensor.raw for slot, tensor in (inputs or {}).items()}
        operands = self.reductions.guarded(kind, args)
        layer = self._named(getattr(self.raw, f"add_{kind}")(*map(_unwrapped, operands)), kind)
        for slot, raw in further.items():
            layer.set_input(slot, raw)
        for name, value in attributes.items():
            setattr(layer, name, value)
        if errors := LOGGER.take_errors():  # A setter that fails only logs it.
            raise Unsupported(f"TensorRT refuses the {kind} layer: {errors}")
        self.reductions.note(layer, operands)
        return layer

    def wrap(
        self,
        layer: Any,
        index: int = 0,
        *,
        shape: Sequence[SizeLike] | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """A result of a TensorRT layer as a tensor."""
        raw = layer.get_output(index)
        if shape is not None and dtype is not None:
            _check_rank(len(shape))
            if not self._checked:
                return Tensor(self._self, dtype, shape, raw)
        dims = _dims_of(raw)
        sizes = [self._unknown_size() if n < 0 else n for n in dims] if shape is None else shape
        tensor = Tensor(self._self, TORCH_DTYPES[raw.dtype], sizes, raw)
        if dtype not in (None, tensor.dtype) or not fits(tensor.shape, dims):
            raise Unsupported(
                f"TensorRT's layer {layer.name} gives {dtype_name(tensor.dtype)}{dims}, "
                f"not {dtype_name(dtype or tensor.dtype)}{list(tensor.shape)}"
            )
        if any(size.expr == 0 for size in tensor.shape):
            raise Unsupported("an intermediate tensor is empty")
        if shape is None:
            self.sizes.learn(tensor)
        return tensor

    def _unknown_size(self) -> Size:
        symbol = size_symbol(f"unknown {len(self.ranges)}")
        self.ranges[symbol] = Range(1, 1, MAX_VOLUME)
        return Size(symbol, self.ranges)

    def _named(self, layer: Any, kind: str) -> Any:
        if layer is None:
            raise Unsupported(f"TensorRT refuses the {kind} layer: {LOGGER.take_errors()}")
        layer.name = f"{self.node_name}/{kind}#{self.raw.num_layers}"
        layer.metadata = self.node_name
        return layer


def trt_dtype(dtype: torch.dtype) -> Any:
    if dtype not in TRT_DTYPES:
        raise Unsupported(f"TensorRT has no {dtype_name(dtype)}")
    return TRT_DTYPES[dtype]


def fits(shape: Sequence[Size], dims: Sequence[int]) -> bool:
    """Whether the two can be the same shape; a negative dim is unknown."""
    return len(shape) == len(dims) and all(
        dim < 0 or size.min <= dim <= size.max for size, dim in zip(shape, dims, strict=True)
    )


def _dims_of(raw: Any) -> list[int]:
    try:
        return list(raw.shape)
    except (ValueError, RuntimeError):  # The binding's answer for the shape of an invalid layer.
        raise Unsupported(f"TensorRT refuses a layer: {LOGGER.take_errors()}") from None


def _check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise Unsupported(f"a tensor has rank {rank}; TensorRT allows {MAX_RANK}")


def _unwrapped(argument: Any) -> Any:
    if isinstance(argument, list):
        return [_unwrapped(item) for item in argument]
    return argument.raw if isinstance(argument, Tensor) else argument
