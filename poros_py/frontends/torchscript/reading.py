"""Reads a TorchScript graph into a program. Calls are inlined, keeping the caller's line."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from poros_py.frontends.torchscript.locations import lines_of, location_of
from poros_py.frontends.torchscript.operators import operator_for
from poros_py.frontends.torchscript.primitives import PRIMITIVES, Run
from poros_py.frontends.torchscript.program import IF, LOOP, Block, Program, Step
from poros_py.frontends.torchscript.torch_private import (
    Schema,
    children_of,
    inline_calls,
    is_native_module,
    parse_schema,
)
from poros_py.frontends.torchscript.values import Number, Refusal, from_python, leaves_of
from poros_py.graph.torch_private import method_of

Locate = Callable[[torch.Node, str | None], str | None]

_CALL = "poros::call"
_CALL_SITE = "poros::call_site"
_CHOICE = "prim::ModuleContainerIndex"
_FIXES = {
    "prim::PythonOp": "it calls back into Python; script that function, or trace the model",
    "prim::ConstantMKLDNNTensor": "the model is optimised for the CPU; give it merely frozen",
}


@dataclass
class _Frame:
    """One call of one graph."""

    caller: str | None
    slots: dict[int, int] = field(default_factory=dict)
    modules: dict[int, Any] = field(default_factory=dict)
    """The values that are known to be a certain module."""


def read(
    graph: torch.Graph, name: str, module: Any = None, locate: Locate = location_of
) -> Program:
    reader = _Reader(name, locate)
    inputs = reader.new_slots(len(list(graph.inputs())))
    steps: list[Step] = []
    outputs = reader.call(graph, inputs, module, None, steps)
    return Program(Block(inputs, tuple(steps), outputs), reader.constants)


@functools.cache
def schema_named(text: str) -> Schema | None:
    return None if text == "(no schema)" else parse_schema(text)


class _Reader:
    def __init__(self, name: str, locate: Locate) -> None:
        self._name = name
        self._locate = locate
        self._count = itertools.count()
        self.constants: dict[int, Any] = {}

    def new_slots(self, count: int) -> tuple[int, ...]:
        return tuple(itertools.islice(self._count, count))

    def call(
        self,
        graph: torch.Graph,
        arguments: Sequence[int],
        module: Any,
        caller: str | None,
        steps: list[Step],
    ) -> tuple[int, ...]:
        graph = graph.copy()
        frame = _Frame(caller)
        parameters = list(graph.inputs())
        if module is not None:
            frame.modules[parameters[0].unique()] = module
        _inline_functions(graph, frame.modules)
        frame.slots = {
            each.unique(): slot for each, slot in zip(parameters, arguments, strict=True)
        }
        self._read_nodes(graph.nodes(), frame, caller, steps)
        return tuple(frame.slots[value.unique()] for value in graph.outputs())

    def _block(self, block: torch.Block, frame: _Frame, site: str | None) -> Block:
        inputs = self._define(block.inputs(), frame)
        steps: list[Step] = []
        self._read_nodes(block.nodes(), frame, site, steps)
        return Block(inputs, tuple(steps), tuple(frame.slots[v.unique()] for v in block.outputs()))

    def _define(self, values: Iterable[torch.Value], frame: _Frame) -> tuple[int, ...]:
        slots = {value.unique(): next(self._count) for value in values}
        frame.slots.update(slots)
        return tuple(slots.values())

    def _read_nodes(
        self, nodes: Iterable[torch.Node], frame: _Frame, site: str | None, steps: list[Step]
    ) -> None:
        for node in nodes:
            kind = node.kind()
            location = self._locate(node, site) or (steps[-1].location if steps else None)
            inputs = tuple(frame.slots[value.unique()] for value in node.inputs())
            if kind == _CALL_SITE:
                site = location
            elif kind == _CALL or (node.hasAttribute("Subgraph") and kind in _WITH_SUBGRAPH):
                results = self._inline(node, inputs, frame, location, steps)
                frame.slots.update(zip((v.unique() for v in node.outputs()), results, strict=False))
            else:
                blocks = tuple(self._block(block, frame, location) for block in node.blocks())
                step = Step(
                    kind, location or self._name, inputs, self._define(node.outputs(), frame)
                )
                if kind in (IF, LOOP):
                    steps.append(
                        replace(step, blocks=blocks, breaks=kind == LOOP and _breaks(node))
                    )
                elif kind == "prim::Constant":
                    steps.extend(self._constant(node, step))
                else:
                    steps.append(_completed(step, node))

    def _inline(
        self,
        node: torch.Node,
        inputs: tuple[int, ...],
        frame: _Frame,
        location: str | None,
        steps: list[Step],
    ) -> tuple[int, ...]:
        if node.kind() != _CALL:
            return self.call(node.g("Subgraph"), inputs, None, location, steps)

        def call_on(module: Any, owner: int, steps: list[Step]) -> tuple[int, ...]:
            graph = method_of(module, node.s("name")).graph
            return self.call(graph, (owner, *inputs[1:]), module, location, steps)

        owner = node.inputsAt(0)
        if owner.node().kind() != _CHOICE:
            return call_on(frame.modules[owner.unique()], inputs[0], steps)

        # A module picked from a container by a variable: one branch for each that it may be.
        container, key = (frame.slots[value.unique()] for value in owner.node().inputs())
        children = children_of(frame.modules[owner.node().inputsAt(0).unique()])
        where = location or self._name
        missing = Step("prim::RaiseException", where, (), self.new_slots(1), _no_such_module)
        rest = Block((), (missing,), missing.outputs)
        for index, (name, child) in reversed(list(enumerate(children))):
            own, matches, result = self.new_slots(3)
            taken = [
                Step("prim::GetAttr", where, (container,), (own,), _child(name), attribute=name)
            ]
            results = call_on(child, own, taken)
            test = Step("aten::eq", where, (key,), (matches,), _is_key(name, index, len(children)))
            sides = (Block((), tuple(taken), results), rest)
            rest = Block(
                (), (test, Step(IF, where, (matches,), (result,), blocks=sides)), (result,)
            )
        steps.extend(rest.steps)
        return rest.outputs

    def _constant(self, node: torch.Node, step: Step) -> Iterator[Step]:
        kind = node.output().type().kind()
        value = None if kind == "FunctionType" else node.output().toIValue()
        if kind == "TensorType" and not isinstance(value, torch.Tensor):
            yield replace(step, run=lambda: (Number(value, None),))
        elif isinstance(value, torch.Tensor) and _is_number(value):
            number = value.item()
            yield replace(step, run=lambda: (Number(number, value.dtype),))
        elif kind == "ClassType" or any(isinstance(v, torch.Tensor) for v in leaves_of(value)):
            self.constants[step.outputs[0]] = value
        else:
            yield replace(step, run=lambda: (from_python(value),))


_WITH_SUBGRAPH = ("prim::fork", "prim::PythonOp")


def _is_number(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and tensor.is_cpu and not tensor.is_complex()


def _nodes_in(block: torch.Graph | torch.Block) -> Iterator[torch.Node]:
    for node in list(block.nodes()):
        yield node
        for inner in node.blocks():
            yield from _nodes_in(inner)


def _inline_functions(graph: torch.Graph, modules: dict[int, Any]) -> None:
    """Has PyTorch inline all calls but those on known modules, whose line it would lose."""
    calls = []
    for node in _nodes_in(graph):
        kind = node.kind()
        if kind == "prim::GetAttr" and (owner := modules.get(node.input().unique())) is not None:
            if is_native_module(child := owner.getattr(node.s("name"))):
                modules[node.output().unique()] = child
        elif kind in ("prim::CallMethod", "prim::CallFunction"):
            calls.append(node)
    for node in calls:
        owner = node.inputsAt(0)
        holder = owner.node().inputsAt(0) if owner.node().kind() == _CHOICE else owner
        known = holder.unique() in modules
        marker = (
            graph.create(_CALL, list(node.inputs()), 1)
            if known
            else graph.create(_CALL_SITE, [], 0)
        )
        marker.copyMetadata(node).insertBefore(node)
        if known:
            marker.s_("name", node.s("name"))
            node.output().replaceAllUsesWith(marker.output().setType(node.output().type()))
            node.destroy()
    inline_calls(graph)


def _breaks(loop: torch.Node) -> bool:
    body = next(iter(loop.blocks()))
    conditions = (loop.inputsAt(1), next(iter(body.outputs())))
    return not all(
        each.node().kind() == "prim::Constant" and each.toIValue() for each in conditions
    )


def _completed(step: Step, node: torch.Node) -> Step:
    """The step with the function that runs it. One that cannot run is refused if it is reached."""
    if step.kind == _CHOICE:
        return replace(step, run=lambda container, key: (None,))
    if step.kind in PRIMITIVES:
        attribute = node.s("name") if step.kind in ("prim::GetAttr", "prim::SetAttr") else None
        try:
            return replace(step, run=PRIMITIVES[step.kind](node), attribute=attribute)
        except Refusal as refusal:
            return replace(step, run=_refusing(str(refusal)))
    if step.kind == "aten::is_autocast_enabled" and _guards_fused_attention(node):
        return replace(step, run=lambda *_: (True,))
    schema = schema_named(node.schema())
    if schema is None or step.kind in _FIXES:
        fix = _FIXES.get(step.kind, "PyTorch has no such op; import the library that defines it")
        return replace(step, run=_refusing(fix))
    arguments = enumerate(schema.arguments)
    writes = tuple(
        index for index, each in arguments if each.alias_info and each.alias_info.is_write
    )
    return replace(step, run=_giving(node.outputsSize(), _operator(node.schema())), writes=writes)


def _guards_fused_attention(node: torch.Node) -> bool:
    """Whether this test for autocast is the one in PyTorch's attention layers.

    Autocast turns off the fused kernels of `nn.MultiheadAttention`, which no engine can hold.
    """
    files = ("torch/nn/modules/activation.py", "torch/nn/modules/transformer.py")
    return any(name.replace("\\", "/").endswith(files) for name, _ in lines_of(node))


@functools.cache
def _operator(schema: str) -> Callable[..., Any]:
    return operator_for(parse_schema(schema))


def _giving(count: int, function: Callable[..., Any]) -> Run:
    def run(*arguments: Any) -> Sequence[Any]:
        result = function(*arguments)
        return result if count > 1 else (result,)[:count]

    return run


def _refusing(reason: str) -> Run:
    def run(*_: Any) -> Sequence[Any]:
        raise Refusal(reason)

    return run


def _child(name: str) -> Run:
    return lambda container: (container.attributes[name],)


def _is_key(name: str, index: int, count: int) -> Run:
    return lambda key: (
        key == name if isinstance(key, str) else (key == index) | (key == index - count),
    )


def _no_such_module() -> Sequence[Any]:
    return PRIMITIVES["prim::RaiseException"](None)("no such module in the container", "KeyError")
