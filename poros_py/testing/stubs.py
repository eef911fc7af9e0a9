"""Writes the source of a converter's stub and of its tests, from the op's schema."""

import keyword
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import torch

from poros_py.graph.torch_private import OpOverload, pytree, schema_of
from poros_py.testing.calls import Call, is_axis

WIDTH = 100
_ANNOTATIONS = {
    "TensorType": "Tensor",
    "IntType": "int",
    "SymIntType": "Size",
    "FloatType": "float",
    "SymFloatType": "float",
    "NumberType": "float",
    "BoolType": "bool",
    "SymBoolType": "bool",
    "StringType": "str",
    "ScalarTypeType": "torch.dtype",
    "DeviceObjType": "torch.device",
    "LayoutType": "torch.layout",
    "MemoryFormatType": "torch.memory_format",
    "GeneratorType": "torch.Generator",
}
_TAKEN = ("net", "torch", "poros")


def function_name(op: OpOverload) -> str:
    """The converter's name, which is its module's too."""
    _, name, overload = str(op).lower().split(".")
    words = [name.strip("_"), *([] if overload == "default" else [overload.strip("_")])]
    return "_".join(["convert", *words])


def converter_source(op: OpOverload, imports: Sequence[str]) -> str:
    """A module that registers a converter whose body is yet to be written."""
    schema, name = schema_of(op), function_name(op)
    parameters = ["net: Network"]
    taken = {each.name for each in schema.arguments}
    for each in schema.arguments:
        if each.kwarg_only and "*" not in parameters:
            parameters.append("*")
        annotation = _annotation(each.real_type)
        # Python's int is SymInt in a custom op's schema, though it is seldom a size.
        if is_axis(each) or op.namespace not in ("aten", "prims"):
            annotation = annotation.replace("Size", "int")
        parameters.append(f"{_parameter(each.name, taken)}: {annotation}")
    results = [_annotation(each.real_type) for each in schema.returns]
    returned = results[0] if len(results) == 1 else f"tuple[{', '.join(results)}]"
    signature = _call(f"def {name}", parameters, f" -> {returned}:")
    names = ["Network", *(["Size"] if "Size" in signature else []), "Tensor"]
    wanted = "`net.result`" if returned == "Tensor" else "`net.results`"
    return "\n".join(
        [
            f'"""The TensorRT converter of {op}."""\n',
            *(["from typing import Any\n"] if "Any" in signature else []),
            *_imports(["torch"], imports),
            "import poros_py as poros",
            f"from poros_py.network import {', '.join(names)}\n\n",
            *_comment(str(schema)),
            f"@poros.converter({op_source(op)})",
            signature,
            f"    # Return the dtype and shape that are in {wanted}.",
            '    # Raise poros.Unsupported("why") for arguments that cannot be converted exactly.',
            f'    raise NotImplementedError("write {name}")\n',
        ]
    )


def tests_source(op: OpOverload, example: Call, entry: str | None) -> str:
    """A module of tests for the stub. `entry` is the op's OpInfo entry, if it has one."""
    name = function_name(op)
    args, kwargs = example.split()
    runs = example.result() is not None
    literal = runs and not _survives_new_values(example)
    positional = [_value_source(each, literal) for each in args]
    named = [f'"{key}": {_value_source(value, literal)}' for key, value in kwargs.items()]
    given = "ARGS, KWARGS" if named else "ARGS"
    helpers = ["check_converter", *(["check_opinfo"] if entry else [])]
    lines = [
        f'"""Tests of the converter of {op}. Run them with pytest."""\n',
        "import torch",
        f"from {name} import {name}\n",
        f"from poros_py.testing import {', '.join(helpers)}\n",
        "torch.manual_seed(0)",
        "# One valid call of the op." if runs else "# PyTorch refuses this guess: make it valid.",
        _call("ARGS = ", positional, "", "[]"),
        *([_call("KWARGS = ", named, "", "{}")] if named else []),
        "\n\ndef test_hard_cases():",
        "    # Other dtypes, shapes, axes and values. `pytest -rP` shows how each fared.",
        _call("    print(check_converter", [name, given], ")"),
    ]
    if entry:
        lines += ["\n\ndef test_opinfo_samples():"]
        lines += [_call("    check_opinfo", [f'"{entry}"', f"converters=[{name}]"], "")]
    return "\n".join(lines) + "\n"


def _imports(plain: Sequence[str], for_effect: Sequence[str]) -> list[str]:
    lines = [f"import {module}" for module in plain]
    lines += [f"import {module}  # noqa: F401 (it defines the op)" for module in for_effect]
    return [*sorted(lines), ""]


def _annotation(type: Any) -> str:
    if type.kind() == "OptionalType":
        return f"{_annotation(type.getElementType())} | None"
    if type.kind() == "ListType":
        return f"list[{_annotation(type.getElementType())}]"
    return _ANNOTATIONS.get(type.kind(), "Any")


def _parameter(name: str, taken: set[str]) -> str:
    if name == "self" and "x" not in taken:
        return "x"
    return f"{name}_" if keyword.iskeyword(name) or name in _TAKEN else name


def op_source(op: OpOverload) -> str:
    source = "torch.ops"
    for part in str(op).split("."):
        source = f'getattr({source}, "{part}")' if keyword.iskeyword(part) else f"{source}.{part}"
    return source


def _comment(text: str) -> list[str]:
    """The text as comment lines, whatever a schema's defaults hold."""
    printable = "".join(each if each.isprintable() else " " for each in text)
    return textwrap.wrap(printable, WIDTH, initial_indent="# ", subsequent_indent="#     ")


def _call(head: str, items: Sequence[str], tail: str, brackets: str = "()") -> str:
    """A call's source: on one line if it fits, or else with an item on each."""
    line = f"{head}{brackets[0]}{', '.join(items)}{brackets[1]}{tail}"
    if len(line) <= WIDTH:
        return line
    indent = head[: len(head) - len(head.lstrip())]
    wrapper = textwrap.TextWrapper(
        WIDTH, indent + " " * 4, indent + " " * 8, break_long_words=False, break_on_hyphens=False
    )
    # Only a tensor's values are wrapped, since a string may hold spaces.
    body = "".join(
        f"{wrapper.fill(item)},\n" if "torch.tensor(" in item else f"{indent}    {item},\n"
        for item in items
    )
    return f"{head}{brackets[0]}\n{body}{indent}{brackets[1]}{tail}"


def _value_source(value: Any, literal: bool) -> str:
    if isinstance(value, torch.Tensor):
        dtype = "" if value.dtype == torch.float32 else f", dtype={value.dtype}"
        if value.is_floating_point() and not literal:
            return f"torch.{_sampler(value).__name__}({list(value.shape)}{dtype})"
        rounded = value.double().round(decimals=4) if value.is_floating_point() else value
        return f"torch.tensor({_value_source(rounded.tolist(), literal)}{dtype})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_value_source(each, literal) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return f'torch.device("{value}")' if isinstance(value, torch.device) else repr(value)


def _sampler(like: torch.Tensor) -> Any:
    return torch.rand if like.numel() > 8 and bool((like >= 0).all()) else torch.randn


def _survives_new_values(example: Call) -> bool:
    """Whether random floats can stand for the example's own, which may be sorted or in a range."""
    generator = torch.Generator().manual_seed(0)

    def drawn(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        fresh: torch.Tensor = _sampler(x)(x.shape, generator=generator, dtype=x.dtype)
        return fresh

    is_ordered = any(word in str(example.op) for word in ("sorted", "bucketize"))
    return not is_ordered and all(_is_finite(example.mapped(drawn).result()) for _ in range(3))


def _is_finite(result: Any) -> bool:
    leaves = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor)]
    return result is not None and all(bool(x.isfinite().all()) for x in leaves)
