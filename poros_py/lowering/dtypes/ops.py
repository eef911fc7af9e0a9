"""The kinds of op that the emulated dtypes treat alike, by name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from poros_py.graph.torch_private import OpOverload, schema_of
from poros_py.graph.types import tensor_types

# fmt: off
CASTS = frozenset({"_to_copy", "to", "convert_element_type", "type_as"})
MOVES = frozenset({
    "_reshape_copy", "_unsafe_index", "alias", "as_strided", "atleast_1d", "atleast_2d",
    "atleast_3d", "broadcast_in_dim", "broadcast_to", "cat", "channel_shuffle", "chunk", "clone",
    "concat", "concatenate", "contiguous", "detach", "diag_embed", "diagonal", "embedding",
    "expand", "expand_as", "flatten", "flip", "gather", "index", "index_select", "lift_fresh_copy",
    "mT", "movedim", "narrow", "numpy_T", "permute", "pixel_shuffle", "pixel_unshuffle", "ravel",
    "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "repeat", "repeat_interleave",
    "replication_pad1d", "replication_pad2d", "replication_pad3d", "reshape", "reshape_as",
    "resolve_conj", "resolve_neg", "roll", "select", "slice", "split", "split_with_sizes",
    "squeeze", "stack", "swapaxes", "swapdims", "t", "take", "take_along_dim", "tile", "transpose",
    "tril", "triu", "unbind", "unflatten", "unfold", "unsqueeze",
})
"""Each element of a result is an element of an operand, or 0."""
WRITES = frozenset({
    "constant_pad_nd", "copy", "diagonal_scatter", "empty", "empty_like", "fill", "full",
    "full_like", "index_add", "index_copy", "index_fill", "index_put", "masked_fill",
    "masked_scatter", "new_empty", "new_full", "new_zeros", "pad", "scalar_tensor", "scatter_add",
    "select_scatter", "slice_scatter", "where", "zero", "zeros", "zeros_like",
})
"""They put or add values of any dtype into a tensor."""
DATA = frozenset({
    "self", "input", "a", "other", "tensors", "weight", "src", "source", "values", "value",
    "fill_value", "s",
})
"""The arguments of those ops that hold elements, and not indices, masks or sizes."""
# fmt: on


def name_of(op: Any) -> str:
    """The name of one of PyTorch's own ops, without its overload. Empty for any other."""
    is_built_in = isinstance(op, OpOverload) and op.namespace in ("aten", "prims")
    return str(op.overloadpacket.__name__) if is_built_in else ""


def dtypes_of(node: Node) -> set[torch.dtype]:
    """Those of the node's operands and results."""
    return {type.dtype for each in (*node.all_input_nodes, node) for type in tensor_types(each)}


def call_with(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], change: Callable[[str, Any], Any]
) -> Any:
    """Calls the op with `change(name, argument)` in the place of each argument."""
    names = (each.name for each in schema_of(op).arguments)
    changed = [change(name, value) for name, value in zip(names, args, strict=False)]
    return op(*changed, **{name: change(name, value) for name, value in kwargs.items()})
