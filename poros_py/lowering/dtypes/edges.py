"""Changes of representation: they cancel within an engine, and run on the host at its edges."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.metadata import Place, annotate, key_of, place_of
from poros_py.graph.origin import origin_of
from poros_py.graph.types import TensorType, constant_of, type_of
from poros_py.lowering.dtypes.ops import CASTS, name_of

aten = torch.ops.aten


@torch.library.custom_op("poros::stored_as", mutates_args=())
def stored_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that is known to change no value, so that a cast back undoes it."""
    return x.to(dtype, copy=True)


stored_as.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))


def source_of(node: Any) -> Node | None:
    """The tensor that holds this one's values in a dtype of TensorRT's, if it was made from one."""
    is_edge = isinstance(node, Node) and place_of(node) is Place.HOST
    if is_edge and node.target in (aten._to_copy.default, aten.view_as_complex.default):
        source: Node = node.args[0]
        return None if type_of(node).dtype == torch.int32 else source
    return None


def place_edge(node: Node) -> bool:
    """Cancels a change of representation, or leaves it to the host. False for any other node."""
    operand: Any = node.args[0] if node.args else None
    if node.target is torch.ops.poros.stored_as.default:
        node.target = aten._to_copy.default
        node.args, node.kwargs = (operand,), {"dtype": type_of(node).dtype}
    elif node.target is aten.view_as_real.default and type_of(node).dtype == torch.float32:
        if pairs := source_of(operand):
            node.replace_all_uses_with(pairs)
        else:  # The conjugate that PyTorch keeps as a flag has no view.
            node.args = (_on_host(aten.resolve_conj.default, node, type_of(operand).dtype),)
    elif node.target is aten.view_as_complex.default:
        if type_of(node).dtype != torch.complex64:
            return False
    elif node.target is not aten.view.dtype or not _is_float64_from_bits(node):
        return False
    annotate(node, place=Place.HOST)
    return True


def skip_stack(node: Node) -> bool:
    """Takes the real or the imaginary part from before the two were stacked, if they were."""
    stack: Any = node.args[0] if node.target is aten.select.int else None
    if stack is None or stack.target is not aten.stack.default or stack.args[1:] != (-1,):
        return False
    if node.args[1:] not in ((-1, 0), (-1, 1)) or place_of(stack) is not Place.ENGINE:
        return False
    if type_of(part := stack.args[0][node.args[2]]) != type_of(node):
        return False
    node.replace_all_uses_with(part)
    return True


def widen_cast_operand(node: Node) -> None:
    """Gives a cast an operand that an engine can read, with the same values."""
    if name_of(node.target) not in CASTS or not isinstance(operand := node.args[0], Node):
        return
    if type_of(operand).dtype.is_complex or constant_of(operand) is not None:
        return
    if source := source_of(operand):
        node.update_arg(0, source)
    elif type_of(operand).dtype in (torch.int8, torch.int16):
        node.update_arg(0, _on_host(aten._to_copy.default, node, torch.int32, dtype=torch.int32))


def _is_float64_from_bits(node: Node) -> bool:
    dtypes = type_of(node.all_input_nodes[0]).dtype, type_of(node).dtype
    return dtypes in ((torch.int64, torch.float64), (torch.int64, torch.uint64))


def _on_host(op: Any, user: Node, result: torch.dtype, **kwargs: Any) -> Node:
    """The op on the user's first operand, made once for all who need it."""
    operand: Any = user.args[0]
    for made in operand.users:
        if made.target is op and place_of(made) is Place.HOST and made < user:
            return made  # type: ignore[no-any-return]
    with user.graph.inserting_before(user):
        node = user.graph.call_function(op, (operand,), kwargs)
    type = TensorType(result, type_of(operand).shape)
    annotate(node, type=type, place=Place.HOST, origin=origin_of(user), key=key_of(user))
    return node
