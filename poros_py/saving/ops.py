"""Ops by name. A name in a file resolves to an op on tensors or numbers, and to nothing else."""

import math
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import cast_symbool_to_symint_guardless

import poros_py.frontends.paddle.custom_ops
import poros_py.graph.nms_op  # noqa: F401
from poros_py.errors import PorosError
from poros_py.graph.bounded import run_bounded
from poros_py.graph.check_op import assume
from poros_py.graph.torch_private import HigherOrderOperator, OpOverload, is_kernel, schema_of


class UnknownOp(PorosError):
    """A name that is not allowed, or whose library is not loaded."""


# fmt: off
_ON_NUMBERS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module, names in {
        operator: (
            "abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow "
            "rshift sub truediv xor"
        ),
        math: "ceil floor trunc",
        torch: "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum",
    }.items()
    for name in names.split()
} | {"round": round, "bool_to_int": cast_symbool_to_symint_guardless, "bounded": run_bounded}
_ON_NUMBERS["assume"] = assume
_HIGHER_ORDER = frozenset({
    "auto_functionalized", "auto_functionalized_v2", "cond", "map_impl", "scan", "while_loop",
})
_WITH_OUTSIDE_EFFECTS = frozenset({"aten::_print", "aten::from_file", "aten::save", "aten::warn"})
_NOT_FOR_TENSORS = frozenset({
    "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d", "c10d_functional",
    "debugprims", "export", "inductor", "prim", "profiler", "rngprims", "static_runtime", "streams",
    "symm_mem",
})
# fmt: on


def name_of_op(op: Any) -> str:
    name = str(op)
    if isinstance(op, HigherOrderOperator):
        name = f"higher_order.{op.name()}"
    elif not isinstance(op, OpOverload):
        name = next((each for each in _ON_NUMBERS if _ON_NUMBERS[each] is op), name)
    if _resolved(name) is not op:
        raise PorosError(f"the model cannot be saved: it calls {op}, which is no op on tensors")
    return name


def op_named(name: str) -> Any:
    if (op := _resolved(name)) is None:
        raise UnknownOp(
            f"{name!r} is no tensor op that PyTorch has here; "
            "if it is a custom op, import the package that defines it first"
        )
    return op


def _resolved(name: str) -> Any:
    if name in _ON_NUMBERS:
        return _ON_NUMBERS[name]
    namespace, *rest = parts = name.split(".")
    if namespace == "higher_order" and ".".join(rest) in _HIGHER_ORDER:
        return getattr(torch.ops.higher_order, rest[0], None)
    if len(parts) != 3 or not all(map(str.isidentifier, parts)) or namespace in _NOT_FOR_TENSORS:
        return None
    op: Any = torch.ops
    for part in parts:
        op = getattr(op, part, None)
    if not isinstance(op, OpOverload) or str(op) != name or not is_kernel(op):
        return None
    schema = schema_of(op)
    if namespace in ("aten", "prims"):
        return None if schema.name in _WITH_OUTSIDE_EFFECTS else op
    types = (str(each.type) for each in (*schema.arguments, *schema.returns))
    return op if any("Tensor" in type for type in types) else None
