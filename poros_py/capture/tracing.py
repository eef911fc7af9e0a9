"""Traces a model under `torch.export`, at one size, into our graph."""

import logging
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from typing import Any

import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, Node

from poros_py.capture import eager_paths, python_builtins, size_arithmetic
from poros_py.capture.carrying import Carrier
from poros_py.capture.constant_inputs import ConstantInputs
from poros_py.capture.conversions import converts, symbolic_conversions
from poros_py.capture.fixed_sizes import fixed_size
from poros_py.capture.functional import made_functional
from poros_py.capture.numbering import Numbering
from poros_py.capture.phases import Explorer, SpyRead
from poros_py.capture.prune_guards import prune_guards
from poros_py.capture.quantized import settled_quantizers
from poros_py.capture.recurrent import retraced
from poros_py.capture.retracing import functionalized
from poros_py.capture.session import Phase, Reorder, Session, Variables, keys_of
from poros_py.capture.size_buffers import size_buffers
from poros_py.capture.state import put_back
from poros_py.capture.torch_private import export_repairs, is_vmap_call, untrack_inputs
from poros_py.capture.trace import Trace
from poros_py.capture.variables import Variable
from poros_py.capture.weights import Weights
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph import origin
from poros_py.graph.guards import Guard
from poros_py.graph.importing import Importer
from poros_py.graph.symbols import Ranges, Sizes, bounds, evaluate
from poros_py.graph.torch_private import quiet_fake_failures, storage_id
from poros_py.graph.types import (
    TensorType,
    all_nodes,
    draws_random_numbers,
    remove_dead_nodes,
    tensor_types,
)
from poros_py.graph.variant import Variant
from poros_py.network.shape_checks import shape_checks

log = logging.getLogger("poros_py")

_MAX_ATTEMPTS = 8
_REORDERINGS: tuple[Reorder, ...] = (lambda keys: keys[::-1], lambda keys: [*keys[1:], *keys[:1]])


class Tracer:
    """Traces one model. Its traces share one copy of the weights and of the state."""

    def __init__(self, given: CompileInputs) -> None:
        self._source = source = given.source
        self._signature = given.signature
        self._devices = given.input_devices
        self.constant_inputs = ConstantInputs(given.signature, given.given)
        self._follows_constants = bool(self.constant_inputs)
        self._weights = Weights(source)
        self._variables = Variables(source.traceable)
        self._explorer = Explorer(source.name, self._variables, self._trace_in_each_order)
        self._carrier = Carrier(self._variables, self._explorer, self._weights.names)
        self._asks = eager_paths.function_that_asks(self._variables.reachable.code)
        self._sizes: list[Sizes] = []
        self._converts_symbolically = False
        self._may_convert_by_choice = True
        """Symbolic conversions spare a graph for each size. They are given up if a trace fails."""
        self._converts_by_choice = False
        self._has_symbolic_sqrt = False
        self._size_buffers = size_buffers(source.traceable)
        self.stops_at_fixed_size = not self.constant_inputs.symbols
        """Whether a trace raises `FixedSize` where it finds one."""
        self.revision = 0
        """Goes up whenever a new size may have changed the state that earlier graphs need."""

    def trace(self, sizes: Sizes) -> Variant:
        """The graph at these sizes, and the guards under which it holds for others."""
        all_sizes = self._sizes if sizes in self._sizes else [*self._sizes, sizes]
        machine = self._explorer.explore(all_sizes)
        variant = self._carrier.variant(machine, all_sizes.index(sizes))
        if self._sizes and all_sizes is not self._sizes:
            self.revision += any(trace.after for trace in machine.all_traces)
        self._sizes = all_sizes
        return variant

    def unused_weights(self, variants: Sequence[Variant]) -> frozenset[str]:
        """The names of the weights that no graph reads."""
        return self._weights.unused(variants)

    def _trace_in_each_order(self, sizes: Sizes, phase: Phase, spied: Set[Variable]) -> Trace:
        """Traces one call, and notes in the signature whether the order of keys matters."""
        trace, numbering = self._trace(sizes, phase, spied, None), Numbering([sizes])
        for reorder in _REORDERINGS[: max(self._signature.most_keys - 1, 0)]:
            if not self._signature.is_ordered:
                try:
                    other = self._trace(sizes, phase, spied, reorder)
                    is_same = other.numbered(numbering, {}) == trace.numbered(numbering, {})
                    self._signature.is_ordered = not is_same
                except PorosError:
                    self._signature.is_ordered = True
        return trace

    def _trace(
        self, sizes: Sizes, phase: Phase, spied: Set[Variable], reorder: Reorder | None
    ) -> Trace:
        name, variables = self._source.name, self._variables
        for _ in range(_MAX_ATTEMPTS):
            session = Session(name, self._signature, variables, sizes, phase, spied, reorder)
            session.stops_at_fixed_size = self.stops_at_fixed_size
            session.constant_inputs = self.constant_inputs
            if self._source.framework == "PyTorch":  # The other frontends have loops of their own.
                session.follows_constants = self._follows_constants
                session.stops_at_constant = not self._follows_constants
            session.size_buffers = {key: int(x) for key, x in self._size_buffers.items()}
            session.stops_at_conversion = (
                self._may_convert_by_choice and not self._converts_symbolically
            )
            try:
                trace = self._run(session)
            except PorosError as error:
                if session.reads_a_constant:
                    continue
                if not session.reads and self._changes_its_choice(session):
                    continue
                if not session.reads and self._starts_converting_symbolically(error, session):
                    continue
                if session.fixed:
                    raise session.fixed from None
                if session.reads or (spied - set(variables.reachable.iterators)):
                    unknown = dict.fromkeys(spied, origin.UNKNOWN)
                    raise SpyRead(session.reads or unknown) from None
                if not session.constant_writes.before:
                    self._stop_answering_as_in_eager(error)
                continue
            finally:
                self._follows_constants |= session.reads_a_constant
                for key, (tensor, value) in session.constant_writes.before.items():
                    put_back(tensor, value)
                    variables.written[key] = tensor
            if session.reads_a_constant:
                continue
            if session.reads:
                raise SpyRead(session.reads)
            if session.is_fixed_by_conversion and self._changes_its_choice(session):
                continue  # The model caught the error that was to end the trace.
            if session.fixed:
                raise session.fixed
            if trace is not None and not self._drops_changed_buffers(trace):
                variables.known.refuse_state(name, trace.variant.written)
                return trace
        raise PorosError(f"{name} writes to a new constant in each trace; write to a clone of it")

    def _drops_changed_buffers(self, trace: Trace) -> bool:
        """Whether to try again, as a buffer that was taken for a setting is state."""
        values = self._variables.snapshot.values
        rebound = (values.get(each.holder, {}).get(each.key) for each in trace.after)
        changed = set(map(id, (*trace.variant.written, *rebound)))
        before = self._size_buffers
        self._size_buffers = {name: x for name, x in before.items() if id(x) not in changed}
        if len(before) > len(self._size_buffers) and self._sizes:
            raise PorosError(f"{self._source.name} changes a buffer at some sizes only")
        return len(before) > len(self._size_buffers)

    def _changes_its_choice(self, session: Session) -> bool:
        """Whether to try again, with symbolic conversions that no trace needs turned on or off."""
        is_failure = self._converts_by_choice and not (
            session.fixed or session.constant_writes.before
        )
        if not (is_failure or session.is_fixed_by_conversion):
            return False
        self._converts_symbolically = self._converts_by_choice = not is_failure
        self._may_convert_by_choice = False
        return True

    def _starts_converting_symbolically(self, error: PorosError, session: Session) -> bool:
        """Whether to try again, as the trace may have stopped at `int`, `len` or `math.sqrt`."""
        cause = error.__cause__
        cause = cause.__cause__ if isinstance(cause, _Failure) else cause
        if not (session.fixed or _needs_values(cause)):
            return False
        frames = traceback.walk_tb(cause.__traceback__ if cause else None)
        codes = [x.f_code for x, _ in frames if origin.is_users_file(x.f_code.co_filename)]
        before = self._converts_symbolically, self._has_symbolic_sqrt
        for code in codes[-1:]:
            self._converts_symbolically |= converts(code)
            self._has_symbolic_sqrt |= bool(session.fixed) and {"math", "sqrt"} <= {*code.co_names}
        return before != (self._converts_symbolically, self._has_symbolic_sqrt)

    def _stop_answering_as_in_eager(self, error: PorosError) -> None:
        """Raises the error, unless the model has a path for tracing that is yet to be tried."""
        if self._asks is None:
            raise error
        log.warning(
            "poros_py: the eager path of %s cannot be traced, so what it does under "
            "torch.compiler.is_compiling() is compiled instead",
            self._asks,
        )
        self._asks = None

    def _run(self, session: Session) -> Trace | None:
        """One trace; None if the model wrote to tensors that have to be traced as buffers."""
        sizes, ranges = session.sizes, self._signature.ranges
        held = [session.phase[variable].types[n] for variable, n in keys_of(session.phase)]
        types = [*self._signature.inputs.values(), *held]
        traces = []
        try:
            with (
                torch.no_grad(),
                warnings.catch_warnings(),
                quiet_fake_failures(),
                export_repairs(),
            ):
                warnings.simplefilter("ignore")
                program = self._export(session, types)
                if session.constant_writes.before:
                    return None
                importer = Importer(session.rename, _origin)
                # The casts of the caller's autocast show only in a second trace.
                is_cast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
                if not made_functional(program) or is_cast:
                    # A second trace drops unused ops, whose sizes the model may have read.
                    if session.recorder and not any(map(is_vmap_call, program.graph.nodes)):
                        traces.append(self._weights.imported(program, importer, types)[0])
                    program = retraced(program, functionalized)
        except PorosError:
            raise
        except Exception as error:
            raise self._refusal(error, session) from error
        finally:
            self._variables.snapshot.restore()
            if session.env is not None:
                untrack_inputs(session.env)
        graph, written = self._weights.imported(program, importer, types)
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
        if self.stops_at_fixed_size:
            session.fixed = session.fixed or fixed_size(needed, ranges)
        in_place: set[Any] = set(map(storage_id, written))
        inputs = graph.find_nodes(op="placeholder")[len(self._signature.inputs) :]
        for key, node in zip(keys_of(session.phase), inputs, strict=True):
            for write in [x for x in node.users if x.target is torch.ops.aten.copy_.default]:
                if write.args[0] is node:  # Its new value is among the outputs.
                    in_place.add(key)
                    graph.erase_node(write)
        remove_dead_nodes(graph)
        self._refuse_seeded_draws(graph)
        variant = Variant(graph, session.outputs, ranges, needed, written)
        return Trace(variant, session.phase, session.after, session.used, session.aliases, in_place)

    def _refuse_seeded_draws(self, graph: Graph) -> None:
        reachable = self._variables.reachable
        if reachable.is_named("manual_seed") and draws_random_numbers(graph):
            raise PorosError(
                f"{self._source.name} seeds PyTorch at {reachable.line_with('manual_seed')}, which "
                "a compiled model would not; draw the numbers ahead, and keep them in a buffer"
            )

    def _export(self, session: Session, types: Sequence[TensorType]) -> ExportedProgram:
        sizes = session.sizes
        devices = [*self._devices, *(x for value in session.phase.values() for x in value.devices)]
        examples = tuple(
            torch.empty(each.shape_at(sizes), dtype=each.dtype, device=device)
            for each, device in zip(types, devices, strict=True)
        )
        varying = tuple(
            {axis: Dim.AUTO for axis, dim in enumerate(each.shape) if sizes.get(dim, 1) > 1}
            for each in types
        )
        dynamic_shapes = {"tensors": varying} if any(varying) else None
        root = _Root(self._source.traceable, session.call_model, self._variables.written)
        reachable = self._variables.reachable
        with (
            eager_paths.modules_as_in_eager(reachable),
            eager_paths.torchvision_as_in_eager(reachable),
            settled_quantizers(reachable),
            eager_paths.answering_as_in_eager(reachable) if self._asks else nullcontext(),
            symbolic_conversions(reachable) if self._converts_symbolically else nullcontext(),
            size_arithmetic.more_methods(),
            size_arithmetic.symbolic_sqrt() if self._has_symbolic_sqrt else nullcontext(),
        ):
            return torch.export.export(root, examples, dynamic_shapes=dynamic_shapes, strict=False)

    def _refusal(self, error: Exception, session: Session) -> PorosError:
        if isinstance(error, _Failure):
            assert isinstance(error.__cause__, Exception)
            error = error.__cause__
        log.debug("The capture failed", exc_info=error)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame for frame in frames if origin.is_users_file(frame.filename)]
        where = (
            f" at {origin.source_line(lines[-1].filename, lines[-1].lineno or 0)}" if lines else ""
        )
        inputs = ", ".join(
            f"{name}: {TensorType(each.dtype, each.shape_at(session.sizes))}"
            for name, each in self._signature.inputs.items()
        )
        kept = ", ".join(map(str, list(session.phase)[:3]))
        if _needs_values(error):
            fix = "write what depends on a tensor's values with torch.where or torch.cond"
            if any(map(_may_hold_sizes, self._signature.inputs.values())):
                fix += ", or give an input that never changes as poros.Input(constant=...)"
        elif "view input mutations" in str(error):
            fix = "it keeps another view of a tensor that it writes to, so take the view in forward"
        else:
            fix = "check that the model runs on such inputs and that torch.export can trace it"
        return PorosError(
            f"{self._source.name} cannot be captured for inputs ({inputs})"
            f"{f', with {kept} as state' if kept else ''}: "
            f"{type(error).__name__}: {first_line(error)[:300]}{where}; {fix}"
        )


def _may_hold_sizes(type: TensorType) -> bool:
    return type.dtype in (torch.int32, torch.int64)


def _needs_values(error: BaseException | None) -> bool:
    return "DataDependent" in type(error).__name__


class _Failure(Exception):
    """Carries an error through export, which would print the graph so far for some kinds."""


class _Root(torch.nn.Module):
    """What is exported. `written` are tensors to trace as buffers, by their ids."""

    def __init__(self, model: torch.nn.Module, call: Any, written: Mapping[int, torch.Tensor]):
        super().__init__()
        self.model = model
        self.call = call
        self.names = {key: f"poros_written_{position}" for position, key in enumerate(written)}
        for key, name in self.names.items():
            self.register_buffer(name, written[key].detach())

    def forward(self, *tensors: torch.Tensor) -> Any:
        stand_ins = {key: getattr(self, name) for key, name in self.names.items()}
        try:
            with python_builtins.as_in_python():
                return self.call(self.model, tensors, stand_ins)
        except RuntimeError as error:
            raise _Failure from error


def _emptiness_guards(graph: Graph, ranges: Ranges, sizes: Sizes) -> Iterator[Guard]:
    """Guards on whether each size that may be 0 is.

    An engine cannot hold a tensor that is only sometimes empty, so each case gets a graph.
    """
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
    path = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
    marked = node.meta.get("custom", {}).get(origin.ANNOTATION)
    op, location, call = marked or (str(node.target), origin.recorded_location(node), node.name)
    return origin.Origin(op, location, call, path.removeprefix("model").removeprefix("."))
