"""Other spellings for the calls that export cannot trace, or would trace for one size alone."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from poros_py.capture import op_spellings, quantized, size_spellings
from poros_py.errors import PorosError
from poros_py.frontends.stand_ins import depends_on_data
from poros_py.graph.origin import current_location
from poros_py.graph.torch_private import for_real, is_recording, pytree, schema_of
from poros_py.graph.types import MASK_DTYPES
from poros_py.network.registry import decomposition_for


def _masked_select(input: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`masked_select`, broadcast first.

    Export bounds the result by the operand's size before it is broadcast.
    """
    return torch.masked_select(*torch.broadcast_tensors(input, mask))


def _tensor_split(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`tensor_split`, as slices.

    Indices in a tensor must be on the CPU, where a compiled model keeps no tensors. PyTorch's own
    split of a dynamic size holds for one remainder alone.
    """
    cuts, dim = args[0] if args else None, args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if isinstance(cuts, torch.Tensor) and cuts.ndim == 1:
        starts = cuts.tolist()
    elif type(cuts) is int and cuts > 0 and isinstance(size := input.size(dim), torch.SymInt):
        starts = [n * (size // cuts) + torch.sym_min(n, size % cuts) for n in range(1, cuts)]
    else:
        return torch.tensor_split(input, *args, **kwargs)
    pieces = itertools.pairwise([0, *starts, None])
    return tuple(torch.ops.aten.slice(input, dim, start, end) for start, end in pieces)


def _shape_as_tensor(x: torch.Tensor) -> torch.Tensor:
    sizes = [torch.scalar_tensor(size, dtype=torch.int64) for size in x.shape]
    return torch.stack(sizes) if sizes else torch.empty(0, dtype=torch.int64)


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, which export does not see, as a write."""
    if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
        raise PorosError(
            f"the model gives a tensor another shape or dtype through .data at "
            f"{current_location()}; assign the new tensor itself"
        )
    tensor.copy_(value.clone())


def _decomposed(op: Any) -> Callable[..., Any]:
    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        definition = decomposition_for(op)
        assert definition is not None
        return definition(input, *args, **kwargs)

    return call


def indexed(x: torch.Tensor, key: Any) -> torch.Tensor:
    """`x[key]`, with constant masks as positions, and numbers as the bounds of slices.

    Export would take the count of a constant mask for a size that depends on data, and PyTorch
    2.11 cannot trace a tensor as a bound.
    """

    def positions(part: Any) -> Sequence[Any]:
        bounds = (part.start, part.stop, part.step) if isinstance(part, slice) else ()
        if any(map(torch.is_tensor, bounds)):
            return [slice(*(each.item() if torch.is_tensor(each) else each for each in bounds))]
        if type(part) is not torch.Tensor or part.dtype != torch.bool or not part.ndim:
            return [part]
        with for_real():
            return part.nonzero(as_tuple=True)

    parts = key if isinstance(key, tuple) else (key,)
    plain = [each for part in parts for each in positions(part)]
    if len(plain) == len(parts) and all(map(operator.is_, plain, parts)):
        return x[key]
    _check_masks(x, parts)
    return x[tuple(plain)]


def _assign(x: torch.Tensor, key: Any, value: Any) -> None:
    """`x[key] = value`. PyTorch 2.11 cannot trace it with a 0-d tensor among plain indices."""
    parts = key if isinstance(key, tuple) else (key,)
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    is_position = len(tensors) == 1 and not tensors[0].ndim and tensors[0].dtype not in MASK_DTYPES
    if is_position and not any(isinstance(part, list | tuple | bool) for part in parts):
        plain: Any = tuple(part.item() if part is tensors[0] else part for part in parts)
        x[plain][...] = value
    else:
        x[key] = value


def _check_masks(x: torch.Tensor, parts: Sequence[Any]) -> None:
    """Raises as PyTorch does for a mask that does not fit, before it becomes positions."""

    def axes_taken(part: Any) -> int:
        if isinstance(part, torch.Tensor):
            return part.ndim if part.dtype == torch.bool else 1
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    axis = 0
    for part in parts:
        taken = x.ndim - sum(map(axes_taken, parts)) if part is ... else axes_taken(part)
        is_mask = type(part) is torch.Tensor and part.dtype == torch.bool
        if is_mask and tuple(x.shape[axis : axis + taken]) != tuple(part.shape):
            raise IndexError(f"a mask of shape {list(part.shape)} does not fit axis {axis}")
        axis += taken


def _from_front(norm: Callable[..., Any]) -> Callable[..., Any]:
    """The norm, with its axes counted from the front.

    Export keeps an axis of size 1 that a norm removes, if it is counted from the end.
    """

    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        def counted(dim: Any) -> Any:
            return pytree.tree_map_only(int, lambda n: n + input.ndim * (n < 0), dim)

        if "dim" in kwargs:
            kwargs["dim"] = counted(kwargs["dim"])
        return norm(input, *args[:1], *counted(args[1:2]), *args[2:], **kwargs)

    return call


def _pooling(pool: Callable[..., Any], op: Any, reduce: Callable[..., Any]) -> Callable[..., Any]:
    """The pooling, with a reduction for each dynamic axis that its window spans.

    A window's size must be a constant.
    """
    arguments = schema_of(op).arguments[1:]
    names, rank = [argument.name for argument in arguments], arguments[0].N

    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        window, padding, dilation = (
            _each_axis(given.get(name, default), rank)
            for name, default in (("kernel_size", 1), ("padding", 0), ("dilation", 1))
        )
        spanned = [
            axis
            for axis in range(-rank, 0)
            if isinstance(window[axis], torch.SymInt)
            and (window[axis], padding[axis], dilation[axis]) == (input.shape[axis], 0, 1)
        ]
        if not spanned or given.get("divisor_override") or given.get("return_indices"):
            return pool(input, *args, **kwargs)
        stride = _each_axis(given.get("stride") or window, rank)
        for axis in spanned:
            window[axis] = stride[axis] = 1
        rest = {name: given[name] for name in names[2:] if name in given}
        reduced = reduce(input, spanned, keepdim=True)
        return reduced if len(spanned) == rank else op(reduced, window, stride, **rest)

    return call


def _with_given_sizes(reshape: Callable[..., Any]) -> Callable[..., Any]:
    """The reshape, with each size that is given as a number a number in its result.

    Export spells a window of 64 as `n // (n // 64)`, and every op after it asks about that.
    """

    def call(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = reshape(input, *args, **kwargs)
        sizes = args[0] if len(args) == 1 and isinstance(args[0], Sequence) else args
        for axis, (given, size) in enumerate(zip(sizes, result.shape, strict=False)):
            if (
                isinstance(given, int)
                and given > 1
                and "//" in str(size)
                and not depends_on_data(size)
            ):
                result = result.narrow(axis, 0, given)
        return result

    return call


def _each_axis(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * rank if len(values) == 1 else values


_SHAPE = torch.ops.aten._shape_as_tensor
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "masked_select": _masked_select,
    "tensor_split": _tensor_split,
    **{
        name: _decomposed(getattr(torch.ops.aten, name).default)
        for name in ("cov", "corrcoef", "quantile", "nanquantile")
    },
}
_SPELLINGS: dict[Any, Callable[..., Any]] = {
    getattr(owner, name): replacement
    for name, replacement in _REPLACEMENTS.items()
    for owner in (torch, torch.Tensor)
}

_SPELLINGS.update({**op_spellings.SPELLINGS, **size_spellings.SPELLINGS, **quantized.SPELLINGS})
_SPELLINGS[torch.Tensor.__getitem__] = indexed
_SPELLINGS[torch.Tensor.__setitem__] = _assign
_DATA: Any = torch.Tensor.data
_SPELLINGS.update({_DATA.__get__: torch.Tensor.detach, _DATA.__set__: _set_data})
_SPELLINGS.update(dict.fromkeys((torch._shape_as_tensor, _SHAPE, _SHAPE.default), _shape_as_tensor))
_SPELLINGS.update(
    (norm, _from_front(norm))
    for norm in (
        *(torch.norm, torch.Tensor.norm, torch.linalg.norm, torch.linalg.vector_norm),
        *(torch.ops.aten.linalg_norm.default, torch.ops.aten.linalg_vector_norm.default),
    )
)
_SPELLINGS.update(
    (each, _with_given_sizes(each))
    for each in (torch.reshape, torch.Tensor.reshape, torch.Tensor.view)
)
_SPELLINGS.update(
    (spelling, _pooling(spelling, packet.default, reduce))
    for kind, reduce in (("avg", torch.mean), ("max", torch.amax))
    for name in (f"{kind}_pool{rank}d" for rank in (1, 2, 3))
    for packet in [getattr(torch.ops.aten, name)]
    for spelling in (getattr(F, name), getattr(torch, name, packet), packet, packet.default)
)


class Traceable(TorchFunctionMode):
    """Swaps calls for spellings that export can trace. Enter it inside a trace."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_replaced = func in _SPELLINGS and args and "out" not in kwargs and is_recording()
        return (_SPELLINGS[func] if is_replaced else func)(*args, **kwargs)
