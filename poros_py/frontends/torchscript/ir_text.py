"""Parses IR text as people write it, and checks what PyTorch's parser lets through."""

import bisect
import difflib
import re
from collections.abc import Iterable
from typing import Any

import torch

from poros_py.errors import PorosError, first_line
from poros_py.frontends.torchscript.ir_constants import (
    PRINTED_TENSOR,
    constant_fault,
    with_readable_literal,
)
from poros_py.frontends.torchscript.ir_module import Lines, without_module
from poros_py.frontends.torchscript.ir_repairs import add_defaults
from poros_py.frontends.torchscript.primitives import PRIMITIVES
from poros_py.frontends.torchscript.program import IF, LOOP
from poros_py.frontends.torchscript.reading import schema_named
from poros_py.frontends.torchscript.torch_private import Schema, parse_ir, schemas_named
from poros_py.graph.torch_private import operator_names

MAX_CHARACTERS = 4_000_000
MAX_NESTING = 32

_EXAMPLE = "see the example in the TorchScript page of the docs"
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|#.*')
_PADDING = re.compile(_STRING_OR_COMMENT.pattern + r"|\s+")
_MARKED_LINE = re.compile(r"#(\d+)\n *~* <--- HERE")
_LINE_END = re.compile(r"\r\n?|\n")
_SCOPE = re.compile(r'\), scope: [^"]*$')
_FIELD = re.compile(r"(?<=[(,]) ?\w+ : ")


class IrText:
    def __init__(self, text: str, name: str) -> None:
        self._name = name
        if len(text) > MAX_CHARACTERS:
            raise PorosError(
                f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; "
                "save the model with torch.jit.save and give that file"
            )
        self.graph = self._parse(self._indented(without_module(self._stripped(text), name)))
        self._complete(self.graph.nodes())
        self._check_nodes(self.graph.nodes())
        if not list(self.graph.outputs()):
            raise PorosError(f"{name} returns nothing; name its results in `return (...)`")

    def locate(self, node: torch.Node, caller: str | None = None) -> str:
        return self._location(str(node.sourceRange()))

    def _location(self, excerpt: str) -> str:
        marked = _MARKED_LINE.search(excerpt)
        return f"{self._name}:{marked[1]}" if marked else self._name

    def _stripped(self, text: str) -> Lines:
        """The lines that say something, without their comments, scopes and padding."""
        lines: Lines = []
        for number, raw in enumerate(_LINE_END.split(text.removeprefix("\ufeff")), start=1):
            line = _PADDING.sub(lambda match: match[1] or " ", raw).strip()
            # The parser does not take the "=" that is printed before an op without results.
            if line := _SCOPE.sub(")", line.removeprefix("= ")):
                lines.append((number, line))
        if not lines:
            raise PorosError(f"{self._name} is empty; {_EXAMPLE}")
        return lines

    def _indented(self, numbered: Lines) -> list[str]:
        """Indents by structure, as the parser demands, and ends each line with its number."""
        lines: list[str] = []
        depth, brackets, returned = 0, 0, False
        for number, line in numbered:
            where = f"{self._name}:{number}"
            if returned and not brackets:
                raise PorosError(f"{where} comes after the graph's return; remove it")
            if not lines and not re.match(r"graph\s*\(", line):
                raise PorosError(f"{where} should start with `graph(`; {_EXAMPLE}")
            opens = not brackets and re.match(r"block\d+\s*\(", line)
            indent = 2 + 4 * depth + 2 * bool(opens) if lines else 0
            depth += bool(opens) - (not brackets and line.startswith("->"))
            returned = returned or (not brackets and line.startswith("return"))
            for character in _STRING_OR_COMMENT.sub("", line):
                brackets += (character in "([") - (character in ")]")
                if max(depth, brackets) > MAX_NESTING:
                    raise PorosError(f"{where} nests over {MAX_NESTING} deep; flatten it")
            if min(depth, brackets) < 0:
                raise PorosError(f"{where} closes what was never opened; {_EXAMPLE}")
            if "NamedTuple(" in line and '"' not in line:
                line = _FIELD.sub("", line).replace("NamedTuple(", "(")
            line = with_readable_literal(line)
            if PRINTED_TENSOR.search(_STRING_OR_COMMENT.sub("", line)):
                raise PorosError(
                    f"{where} stands for a tensor whose values the text does not hold, so weights "
                    "are missing; make it an input of the graph, or give the module itself"
                )
            lines.append(f"{' ' * indent}{line} #{number}")
        return lines

    def _parse(self, lines: list[str]) -> torch.Graph:
        graph = _parsed(lines)
        if not isinstance(graph, str):
            return graph
        where = self._location(graph)
        if where == self._name:
            # The parser did not say where, so find the shortest start that fails in the same way.
            ends = range(len(lines))
            last = bisect.bisect(ends, False, key=lambda end: _parsed(lines[: end + 1]) == graph)
            where += ":" + lines[last].rpartition("#")[2]
        cause = first_line(Exception(graph)).removesuffix(":").removesuffix(" here")
        raise PorosError(f"{where} is not valid TorchScript IR: {cause[:200]}; {_EXAMPLE}")

    def _complete(self, nodes: Iterable[torch.Node]) -> None:
        for node in list(nodes):
            for block in node.blocks():
                self._complete(block.nodes())
            if node.kind() not in PRIMITIVES and schema_named(node.schema()) is None:
                add_defaults(self.graph, node)

    def _check_nodes(self, nodes: Iterable[torch.Node]) -> None:
        for node in nodes:
            for block in node.blocks():
                self._check_nodes(block.nodes())
            if fault := _fault(node):
                raise PorosError(f"{self.locate(node)}: {fault}")


def _parsed(lines: list[str]) -> torch.Graph | str:
    """The graph, or the parser's complaint."""
    try:
        return parse_ir("\n".join(lines) + "\n")
    except Exception as error:
        return str(error)


def _fault(node: torch.Node) -> str | None:
    kind = node.kind()
    if kind in (IF, LOOP):
        return None if _blocks_fit(node) else f"the blocks of this {kind} do not fit it; {_EXAMPLE}"
    if list(node.blocks()):
        return f"{kind} takes no blocks; remove them"
    if kind == "prim::Constant":
        return constant_fault(node)
    if kind in ("prim::GetAttr", "prim::SetAttr", "prim::CreateObject", "prim::CallMethod"):
        return f"{kind} needs a module, which text does not hold; give the module itself"
    if kind in PRIMITIVES:
        return None if _primitive_fits(node) else f"{kind} does not fit these values; {_EXAMPLE}"
    schema = schema_named(node.schema())
    if schema is not None and not _writes_by_accident(node, schema):
        if len(schema.returns) == node.outputsSize():
            return None
        return f"{kind} gives {len(schema.returns)} results, not {node.outputsSize()}; name each"
    forms = [str(each) for each in schemas_named(kind) if "(a!) out" not in str(each)]
    if not forms:
        similar = difflib.get_close_matches(kind, operator_names(), n=1)
        fix = f"did you mean {similar[0]}?" if similar else "import the library that defines it"
        return f"{kind} is not an op that PyTorch knows; {fix}"
    given = ", ".join(value.type().annotation_str for value in node.inputs())
    return f"{kind} does not take ({given}); give every argument of one of {' | '.join(forms[:4])}"


def _writes_by_accident(node: torch.Node, schema: Schema) -> bool:
    """Whether one argument too many has picked the `out=` overload, as in `relu(%0, %0)`."""
    values = list(node.inputs())
    return any(
        argument.is_out and (value.node().kind() == "prim::Param" or values.count(value) > 1)
        for argument, value in zip(schema.arguments, values, strict=False)
    )


def _primitive_fits(node: torch.Node) -> bool:
    inputs = [value.type() for value in node.inputs()]
    outputs: list[Any] = [value.type() for value in node.outputs()]
    given: Any = inputs[0] if len(inputs) == 1 else None
    made: Any = outputs[0] if len(outputs) == 1 else None
    match node.kind():
        case "prim::ListConstruct" if made and made.kind() == "ListType":
            return _all_fit(inputs, [made.getElementType()] * len(inputs))
        case "prim::DictConstruct" if made and made.kind() == "DictType":
            return _all_fit(inputs, made.containedTypes() * (len(inputs) // 2))
        case "prim::TupleConstruct" if made and made.kind() == "TupleType":
            return _all_fit(inputs, made.elements())
        case "prim::ListUnpack" if given and given.kind() == "ListType":
            return _all_fit([given.getElementType()] * len(outputs), outputs)
        case "prim::TupleUnpack" if given and given.kind() == "TupleType":
            return _all_fit(given.elements(), outputs)
        case kind if kind.endswith(("Construct", "Unpack")):
            return False
    try:
        PRIMITIVES[node.kind()](node)
    except (RuntimeError, IndexError, PorosError):
        return False
    return True


def _blocks_fit(node: torch.Node) -> bool:
    def types(values: Iterable[torch.Value]) -> list[Any]:
        return [value.type() for value in values]

    inputs, outputs, blocks = types(node.inputs()), types(node.outputs()), list(node.blocks())
    boolean, integer = torch.BoolType.get(), torch.IntType.get()
    if node.kind() == IF:
        sides = (not types(b.inputs()) and _all_fit(types(b.outputs()), outputs) for b in blocks)
        return len(blocks) == 2 and _all_fit(inputs, [boolean]) and all(sides)
    return (
        len(blocks) == 1
        and _all_fit(inputs, [integer, boolean, *outputs])
        and _all_fit(types(blocks[0].inputs()), [integer, *outputs])
        and _all_fit(types(blocks[0].outputs()), [boolean, *outputs])
    )


def _all_fit(given: list[Any], declared: list[Any]) -> bool:
    """Whether each type fits its declared one. Sizes in a tensor's type are a note only."""
    return len(given) == len(declared) and all(
        a.isSubtypeOf(b) or a.annotation_str == b.annotation_str
        for a, b in zip(given, declared, strict=True)
    )
