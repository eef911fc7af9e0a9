"""One trace of a model under `torch.export`, at one size, into our graph."""

import traceback
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, Node

from poros_py.capture.functional import made_functional
from poros_py.capture.prune_guards import prune_guards
from poros_py.capture.recurrent import SymbolicLengths, retraced
from poros_py.capture.retracing import functionalized
from poros_py.capture.shape_checks import shape_checks
from poros_py.capture.state import preserved
from poros_py.capture.traceable import Traceable
from poros_py.errors import PorosError, first_line
from poros_py.frontends.source import Source
from poros_py.graph import origin
from poros_py.graph.guards import Guard, GuardRecorder
from poros_py.graph.importing import SYMBOLIC_TYPES, Importer
from poros_py.graph.metadata import annotate, make_state, names_of
from poros_py.graph.signature import CONSTANT_TYPES, Layout, Signature, Slot
from poros_py.graph.symbols import Ranges, Sizes, bounds, evaluate
from poros_py.graph.torch_private import (
    declare_symbol,
    on_traced_node,
    pytree,
    quiet_fake_failures,
    storage_id,
    untrack_inputs,
)
from poros_py.graph.types import (
    TensorType,
    add_constant,
    all_nodes,
    remove_dead_nodes,
    tensor_types,
)
from poros_py.graph.variant import Variant


class Tracer:
    """Traces one model. Its traces share one copy of the weights and of the state."""

    def __init__(
        self, source: Source, signature: Signature, devices: Sequence[torch.device]
    ) -> None:
        self._source = source
        self._signature = signature
        self._devices = devices
        self._copies: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._names: dict[Any, list[str]] = defaultdict(list)
        for name, weight in source.weights.items():
            if isinstance(weight, torch.Tensor):
                self._names[_memory_of(weight)].append(name)

    def trace(self, sizes: Sizes) -> Variant:
        """The graph at these sizes, and the guards under which it holds for others."""
        session = _Session(self._source, self._signature, sizes)
        ranges = self._signature.ranges
        traces = []
        try:
            with preserved(self._source.traceable), torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                program = self._export(session, sizes)
                importer = Importer(session.rename, _origin)
                if not made_functional(program):
                    # A second trace drops unused ops, whose sizes the model may have read.
                    traces += [self._import(program, importer)[0]] if session.recorder else []
                    program = retraced(program, functionalized)
        except PorosError:
            raise
        except Exception as error:
            raise self._refusal(error, sizes) from error
        finally:
            if session.env is not None:
                untrack_inputs(session.env)
        graph, written = self._import(program, importer)
        # PyTorch cannot trace a size of 1 as a symbol, so such a trace holds for 1 alone.
        guards = [Guard(sympy.Eq(s, 1), "a size of 1", False) for s in sizes if sizes[s] == 1]
        guards += session.recorder.take(session.rename, ranges) if session.recorder else []
        guards += _emptiness_guards(graph, ranges, sizes)
        checks = {each.condition: each for each in shape_checks(graph, ranges, sizes)}
        needed = prune_guards(guards, [*traces, graph], ranges)
        known = {each.condition for each in needed}
        needed += tuple(
            guard
            for condition, guard in checks.items()
            if known.isdisjoint((condition, condition.reversed))
        )
        remove_dead_nodes(graph)
        return Variant(graph, session.outputs, ranges, needed, written)

    def _export(self, session: "_Session", sizes: Sizes) -> ExportedProgram:
        types = self._signature.inputs.values()
        examples = tuple(
            torch.empty(each.shape_at(sizes), dtype=each.dtype, device=device)
            for each, device in zip(types, self._devices, strict=True)
        )
        varying = tuple(
            {axis: Dim.AUTO for axis, dim in enumerate(each.shape) if sizes.get(dim, 1) > 1}
            for each in types
        )
        dynamic_shapes = {"tensors": varying} if any(varying) else None
        root = _Root(self._source.traceable, session.call_model)
        with quiet_fake_failures():
            return torch.export.export(root, examples, dynamic_shapes=dynamic_shapes, strict=False)

    def _refusal(self, error: Exception, sizes: Sizes) -> PorosError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame for frame in frames if origin.is_users_file(frame.filename)]
        where = (
            f" at {origin.source_line(lines[-1].filename, lines[-1].lineno or 0)}" if lines else ""
        )
        inputs = ", ".join(
            f"{name}: {TensorType(each.dtype, each.shape_at(sizes))}"
            for name, each in self._signature.inputs.items()
        )
        if "DataDependent" in type(error).__name__:
            fix = "write what depends on a tensor's values with torch.cond, or script the model"
        else:
            fix = "check that the model runs on such inputs and that torch.export can trace it"
        return PorosError(
            f"{self._source.name} cannot be captured for inputs ({inputs}): "
            f"{type(error).__name__}: {first_line(error)[:300]}{where}; {fix}"
        )

    def _import(
        self, program: ExportedProgram, importer: Importer
    ) -> tuple[Graph, tuple[torch.Tensor, ...]]:
        signature = program.graph_signature
        targets = [
            None if spec.kind == OutputKind.USER_OUTPUT else spec.target
            for spec in signature.output_specs
        ]
        weights = {**program.state_dict, **program.constants}
        graph = Graph()
        operands: dict[Any, Node] = {}
        written = []
        inputs = iter(self._signature.inputs.values())
        for spec, traced in zip(signature.input_specs, program.graph.nodes, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                node = operands[spec.arg.name] = graph.placeholder(spec.arg.name)
                annotate(node, type=next(inputs))
                continue
            weight = weights.get(spec.target or "")
            if not isinstance(weight, torch.Tensor):
                raise PorosError(
                    f"{self._source.name} prints or uses a custom class ({spec.arg.name}), "
                    "which cannot be compiled; take that out of its forward"
                )
            if spec.target in targets:
                written.append(weight)
            copy = self._copy(str(spec.target), weight) if traced.users else weight
            node = operands[spec.target] = add_constant(graph, copy, spec.arg.name)
            annotate(node, names=self._names.get(_memory_of(weight), []))
            if spec.target in targets:
                make_state(node)
        results = importer.copy(program.graph_module, list(operands.values()), graph)
        pairs = list(zip(targets, results, strict=True))
        for target, value in pairs:
            if target is not None:
                graph.call_function(torch.ops.aten.copy_.default, (operands[target], value))
        graph.output(tuple(value for target, value in pairs if target is None))
        return graph, tuple(written)

    def unused_weights(self, variants: Sequence[Variant]) -> frozenset[str]:
        """Those that share no memory with a weight that a graph reads."""
        used = {name for each in variants for x in each.graph.nodes for name in names_of(x)}
        read = {_memory_of(weight)[0] for weight, _ in self._copies.values()}
        idle = (names for (storage, *_), names in self._names.items() if storage not in read)
        return frozenset(name for names in idle for name in names) - used

    def _copy(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        original, copy = self._copies.get(name, (None, None))
        if copy is None or original is None or not original.is_set_to(weight):
            copy = weight.detach().to("cpu", copy=True)
            self._copies[name] = (weight, copy)
        return copy


def _memory_of(weight: torch.Tensor) -> tuple[Any, ...]:
    if weight.layout != torch.strided:
        return (id(weight),)
    return storage_id(weight), weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


class _Root(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Any) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(self.model, tensors)


class _Session:
    """What is learnt from inside one trace."""

    def __init__(self, source: Source, signature: Signature, sizes: Sizes) -> None:
        self._name = source.name
        self._signature = signature
        self._sizes = sizes
        self.rename: dict[sympy.Symbol, sympy.Symbol] = {}
        self.recorder: GuardRecorder | None = None
        self.env: Any = None
        self.outputs: Layout

    def call_model(self, model: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        self._watch_sizes(tensors)
        on_traced_node(origin.note_location)
        args, kwargs = self._signature.arguments(tensors)
        with SymbolicLengths(), Traceable():
            paths, tree = pytree.tree_flatten_with_path(model(*args, **kwargs))
        leaves, results = [], []
        for path, leaf in paths:
            name = "output" + pytree.keystr(path)
            if isinstance(leaf, (torch.Tensor, *SYMBOLIC_TYPES)):
                results.append(leaf)
            elif not isinstance(leaf, (*CONSTANT_TYPES, complex)):
                raise PorosError(
                    f"{name} of {self._name} is a {type(leaf).__name__}; return tensors, numbers, "
                    "and lists, tuples and dicts of them (for a cache, pass use_cache=False)"
                )
            leaves.append(leaf if isinstance(leaf, (*CONSTANT_TYPES, complex)) else Slot(name))
        self.outputs = Layout(tree, tuple(leaves))
        return tuple(results)

    def _watch_sizes(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor, declared in zip(tensors, self._signature.inputs.values(), strict=True):
            for size, ours in zip(tensor.shape, declared.shape, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.env, theirs = size.node.shape_env, size.node.expr
                    low, _, high = self._signature.ranges[ours]
                    declare_symbol(self.env, theirs, low, self._sizes[ours], high)
                    self.rename[theirs] = ours
                    self.recorder = self.recorder or GuardRecorder(self.env)


def _emptiness_guards(graph: Graph, ranges: Ranges, sizes: Sizes) -> Iterator[Guard]:
    """An engine cannot hold a tensor that is only sometimes empty, so each case gets a graph."""
    first_with: dict[sympy.Expr, Node] = {}
    for node in all_nodes(graph):
        for dim in (dim for each in tensor_types(node) for dim in each.shape):
            if not isinstance(dim, int) and dim.free_symbols <= ranges.keys():
                first_with.setdefault(dim, node)
    for dim, node in first_with.items():
        if bounds(dim, ranges)[0] <= 0:
            condition = sympy.Gt if evaluate(dim, sizes) else sympy.Le
            yield Guard(
                condition(dim, 0), origin.origin_of(node).location, False, on_emptiness=True
            )


def _origin(node: Node) -> origin.Origin:
    if marked := node.meta.get("custom", {}).get(origin.ANNOTATION):
        return origin.Origin(*marked)
    return origin.Origin(str(node.target), origin.recorded_location(node), node.name)
