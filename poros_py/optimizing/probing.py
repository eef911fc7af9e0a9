"""Runs a module in PyTorch, to learn which sizes it takes and what it does besides returning."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from poros_py.graph.inputs import tiled
from poros_py.lowering.precision import MATMULS_AND_CONVOLUTIONS
from poros_py.optimizing.calls import Axis, Call, Flat
from poros_py.optimizing.torch_private import TorchDispatchMode

aten = torch.ops.aten

_ALONG_AN_AXIS = {
    *(aten.gather, aten.index_select, aten.scatter, aten.scatter_, aten.scatter_add),
    *(aten.scatter_add_, aten.scatter_reduce, aten.scatter_reduce_, aten.index_add),
    *(aten.index_add_, aten.index_copy, aten.index_copy_, aten.index_fill, aten.index_fill_),
}
_COUNTED = {name.strip("_") for name in MATMULS_AND_CONVOLUTIONS} | {"lstm_cell", "gru_cell"}
_BY_TENSORS = {aten.index, aten.index_put, aten.index_put_}


def runs_at(module: nn.Module, example: Flat, sizes: Mapping[Axis, int]) -> bool:
    """Whether the module takes the example, with its values cut or repeated to these sizes."""
    return matmuls_at(module, example, sizes) is not None


def matmuls_at(module: nn.Module, example: Flat, sizes: Mapping[Axis, int]) -> int | None:
    """How many matmuls and convolutions it calls at these sizes. None if it fails."""
    try:
        checked = CheckedIndices()  # type: ignore[no-untyped-call]
        with checked, _Matmuls() as matmuls, warnings.catch_warnings(action="ignore"):
            call = resized(example, sizes)
            module.forward(*call.args, **call.kwargs)
    except Exception:
        return None
    return int(matmuls.count)


class _Matmuls(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "__name__", "").strip("_") in _COUNTED
        return func(*args, **(kwargs or {}))


def resized(example: Flat, sizes: Mapping[Axis, int]) -> Call:
    leaves = list(example.leaves)
    for (position, axis), size in sizes.items():
        if axis is None:
            leaves[position] = size
        elif size != (leaf := leaves[position]).shape[axis]:
            leaves[position] = tiled(leaf, (*leaf.shape[:axis], size, *leaf.shape[axis + 1 :]))
    return example.call(leaves).copied()


class CheckedIndices(TorchDispatchMode):
    """Raises for an index out of range, for which a GPU kernel would end the CUDA context."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, low, high in _indices(func.overloadpacket, args):
            if index.numel() and not low <= int(index.min()) <= int(index.max()) < high:
                raise IndexError(f"an index of {func} is out of range")
        return func(*args, **(kwargs or {}))


def _indices(op: Any, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each tensor of indices that the op is given, with its bounds."""
    if op in (aten.embedding, aten.embedding_bag):
        yield args[1], 0, len(args[0])
    elif op in _ALONG_AN_AXIS and args[0].ndim:
        yield args[2], 0, args[0].shape[args[1]]
    elif op in _BY_TENSORS:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -args[0].shape[axis], args[0].shape[axis]
            axis += index.ndim if is_mask else 1


@contextlib.contextmanager
def noting_assignments(module: nn.Module) -> Iterator[list[str]]:
    """Yields a list that gets each attribute that is set in the module or below it."""
    paths = {id(each): f"{path}." if path else "" for path, each in module.named_modules()}
    assigned: list[str] = []
    original = nn.Module.__setattr__

    def assign(owner: nn.Module, name: str, value: Any) -> None:
        is_same = isinstance(value, torch.Tensor) and value is getattr(owner, name, None)
        is_scratch = isinstance(value, torch.dtype | torch.device)  # No size or value sets it.
        if id(owner) in paths and not (is_same or is_scratch or is_derived(owner, name)):
            assigned.append(paths[id(owner)] + name)
        original(owner, name, value)

    nn.Module.__setattr__ = assign  # type: ignore[method-assign, assignment]
    try:
        yield assigned
    finally:
        nn.Module.__setattr__ = original  # type: ignore[method-assign]


def is_derived(module: nn.Module, name: str) -> bool:
    """Whether it is a weight that PyTorch's weight norm, spectral norm or pruning computes."""
    return any(isinstance(getattr(module, name + x, None), nn.Parameter) for x in ("_g", "_orig"))
