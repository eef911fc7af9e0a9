"""The constants of IR text, which PyTorch prints in more ways than its parser reads."""

import re
from typing import Any

import torch

from poros_py.frontends.torchscript.reading import schema_named

PRINTED_TENSOR = re.compile(r"<Tensor|\[ ?\w+Type\{")
"""PyTorch prints no value of a large tensor, and four digits of each in a small one."""

_CONSTANT = re.compile(r"(%[\w.]+ ?: ?)(.+?)( ?= ?prim::Constant ?\[ ?value ?= ?)(.*)(\] ?\( ?\))")
_NUMBER = re.compile(r"(?<![\w.+-])-?\d+(?![\w.])")
_PRINTED_INTEGERS = re.compile(r"((?:-?\d+ )+)\[ ?\w+(?:Long|Int|Bool)Type\{[\d,]+\} ?\]")
_NOT_FINITE = ("nan", "-nan", "inf", "-inf")
_LOOSE_NUMBERS = {("int", "f"), ("float", "i"), ("Optional[int]", "f"), ("Optional[float]", "i")}
"""A declared type, and the kind of a literal that is not of it."""
_LITERALS: dict[str, Any] = {
    "IntType": int,
    "FloatType": float,
    "BoolType": bool,
    "StringType": str,
    "ListType": list,
    "TensorType": torch.Tensor,
}


def with_readable_literal(line: str) -> str:
    """Rewrites a literal that the parser would misread. `constant_fault` finishes the work."""
    if not (match := _CONSTANT.fullmatch(line)):
        return line
    colon, declared, equals, literal, end = match.groups()
    element, literal = declared.replace(" ", "").rstrip("?").removesuffix("[]"), literal.strip()
    if literal.replace(" ", "") == "[]":
        literal = f"annotate(List[{element}], [])"
    elif element == "float" and literal.startswith("["):
        literal = _NUMBER.sub(r"\g<0>.0", literal)
    elif element == "bool":
        literal = literal.replace("True", "1").replace("False", "0")
    elif integers := _PRINTED_INTEGERS.fullmatch(literal):
        literal = f"[{', '.join(integers[1].split())}]"
    elif literal.startswith("{") and not element.startswith("Dict"):
        literal = literal.strip("{} ").replace("true", "1").replace("false", "0")
    if literal in _NOT_FINITE:
        literal = f'"{literal}"'
    return f"{colon}{declared}{equals}{literal}{end}"


def constant_fault(node: torch.Node) -> str | None:
    """Gives the node's literal its declared type, or says why it cannot have it."""
    if node.outputsSize() != 1 or node.inputsSize():
        return "prim::Constant takes nothing and gives one value; write one for each value"
    declared: Any = node.output().type()
    try:
        if node.hasAttribute("value") and _conform(node, declared):
            return None
        value: Any = node.output().toIValue()
        fits = isinstance(value, _LITERALS.get(declared.kind(), object))
        if declared.kind() == "ListType" and fits:
            element = declared.getElementType().kind()
            fits = all(isinstance(item, _LITERALS.get(element, object)) for item in value)
    except (RuntimeError, TypeError, ValueError):
        fits = False
    if not fits:
        return f"the constant is not of its declared type, {declared}; correct one or the other"
    return None


def _conform(node: Any, declared: Any) -> bool:
    """Casts the literal to its declared type.

    True for a number that is to stay as it is written, whatever its declared type.
    """
    if (
        node.kindOf("value") == "s"
        and node.s("value") in _NOT_FINITE
        and "str" not in str(declared)
    ):
        node.f_("value", float(node.s("value")))
    kind = node.kindOf("value")
    if declared.kind() == "TensorType" and kind in ("i", "f", "ival"):
        tensor = torch.tensor(getattr(node, kind)("value"), dtype=declared.dtype())
        node.t_("value", tensor.reshape(declared.sizes() or tensor.shape))
    elif (str(declared), kind) in _LOOSE_NUMBERS:
        if _is_only_a_scalar(node.output()):
            return True
        if kind == "i":
            node.f_("value", float(node.i("value")))
    return False


def _is_only_a_scalar(constant: torch.Value) -> bool:
    """Whether each use is as a `Scalar`, for which TorchScript takes a number as it is written."""
    for use in constant.uses():
        schema = schema_named(use.user.schema())
        if schema is None or use.offset >= len(schema.arguments):
            return False
        if str(schema.arguments[use.offset].type) not in ("number", "Optional[number]"):
            return False
    return True
