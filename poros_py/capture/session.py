"""The inside of one trace: sets the model's variables, calls it, and notes what changed."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import sympy
import torch

from poros_py.capture.assertions import as_if_valid
from poros_py.capture.constant_inputs import ConstantInputs
from poros_py.capture.constant_values import ConstantValues, on_constant_read
from poros_py.capture.conversions import is_converting
from poros_py.capture.fixed_sizes import FixedSize, fixed_size
from poros_py.capture.frozen import Freezer, Frozen
from poros_py.capture.known_values import KnownValues
from poros_py.capture.packed import with_pytorchs_sequences
from poros_py.capture.reachable import Reachable
from poros_py.capture.recurrent import SymbolicLengths
from poros_py.capture.size_buffers import KnownSizes
from poros_py.capture.size_keys import hashing_sizes, holds_a_size, refuse_other_lookups
from poros_py.capture.spies import GeneratorSpy, Spy
from poros_py.capture.state import Snapshot
from poros_py.capture.torch_private import on_data_dependent_error, skip_fake_cache
from poros_py.capture.traceable import Traceable
from poros_py.capture.variables import MISSING, RandomState, SizeKey, Variable, holds_tensors
from poros_py.capture.watching import ConstantWrites, Watcher
from poros_py.errors import PorosError
from poros_py.graph import origin
from poros_py.graph.guards import GuardRecorder, as_if_not_empty
from poros_py.graph.importing import SYMBOLIC_TYPES
from poros_py.graph.signature import CONSTANT_TYPES, Layout, Signature, Slot
from poros_py.graph.symbols import Sizes
from poros_py.graph.torch_private import (
    RECURRENT_CACHES,
    answer_data_questions,
    declare_symbol,
    for_real,
    on_traced_node,
    pytree,
    storage_id,
)
from poros_py.graph.updates import Arguments, Outcome

Phase = Mapping[Variable, Frozen]
"""The values of the variables that calls change, as they are between two calls."""
Key = tuple[Variable, int]
"""One tensor in a variable's value, by its position."""
Reorder = Callable[[list[Any]], list[Any]]


def keys_of(phase: Phase) -> list[Key]:
    return [(variable, n) for variable, value in phase.items() for n in range(len(value.types))]


class Variables:
    """A model's variables, and their values before it was first traced."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.reachable = Reachable(model)
        self.snapshot = Snapshot(self.reachable.holders)
        self.freezer = Freezer(self.reachable)
        self.initial = functools.cache(self._initial)
        self.known = KnownValues(model)
        self.written: dict[int, torch.Tensor] = {}
        """Tensors that are no buffers, but that the model writes to. Traces make them buffers."""

    def _initial(self, variable: Variable) -> tuple[Frozen, list[torch.Tensor]]:
        value = self.snapshot.values[variable.holder].get(variable.key, MISSING)
        return self.freezer.freeze(value, is_initial=True)


class Session:
    """One call of the model under export. The phase's tensors follow its inputs and its results."""

    def __init__(
        self,
        name: str,
        signature: Signature,
        variables: Variables,
        sizes: Sizes,
        phase: Phase,
        spied: Set[Variable],
        reorder: Reorder | None,
    ) -> None:
        self._name, self._signature, self._variables = name, signature, variables
        self.sizes, self.phase, self._spied, self._reorder = sizes, phase, spied, reorder
        self.rename: dict[sympy.Symbol, sympy.Symbol] = {}
        self.recorder: GuardRecorder | None = None
        self.env: Any = None
        self.stops_at_fixed_size = False
        self.fixed: FixedSize | None = None
        self.stops_at_conversion = False
        self.is_fixed_by_conversion = False
        """Whether `int`, `float` or `len` took a dynamic size as a plain number."""
        self.size_buffers: Mapping[str, int] = {}
        """The buffers whose values the trace is to know, by their names."""
        self.constant_inputs = ConstantInputs(signature)
        self.follows_constants = False
        """Whether the trace knows the values of constants, which makes it slower."""
        self.stops_at_constant = False
        self.reads_a_constant = False
        """Whether it has stopped where it would gain by that."""
        self.constant_writes = ConstantWrites()
        self.reads: dict[Variable, str] = {}
        """The line at which each spied variable was used."""
        self.outputs: Layout
        self.after: dict[Variable, Frozen] = {}
        self.used: set[Variable] = set()
        self.aliases: list[set[Key | int]] = []
        """Tensors of `after` that share memory, with each other or with a weight's storage."""

    def call_model(
        self, model: torch.nn.Module, tensors: Sequence[Any], stand_ins: Mapping[int, Any]
    ) -> Any:
        with hashing_sizes() as lines:
            results = self._call(model, tensors, stand_ins)
        refuse_other_lookups(lines, {each.name for each in self.after if each.is_memo})
        return results

    def _call(
        self, model: torch.nn.Module, tensors: Sequence[Any], stand_ins: Mapping[int, Any]
    ) -> Any:
        count = len(self._signature.inputs)
        inputs, held = tensors[:count], tensors[count:]
        self._watch_sizes(inputs)
        answer_data_questions(as_if_not_empty)
        answer_data_questions(as_if_valid)
        on_traced_node(origin.note_location)
        self.constant_writes.watch()
        watcher = Watcher(stand_ins, held)
        on_data_dependent_error(lambda error: watcher.errors.append(error))
        constants = ConstantValues()
        inputs = self.constant_inputs.traced(inputs, constants)
        if self.stops_at_constant:
            on_constant_read(self._stop_at_constant)
        args, kwargs = self._signature.arguments(inputs, self._reorder)
        arguments = Arguments(self._signature.named(args, kwargs))
        seeds = [(model.get_buffer(name), value) for name, value in self.size_buffers.items()]
        known_sizes = KnownSizes(seeds) if seeds else contextlib.nullcontext()
        known_values = self._variables.known.answering(model)
        with for_real():
            before = Snapshot(self._variables.reachable.holders)
        try:
            remaining = iter(held)
            with for_real():
                for variable, value in self.phase.items():
                    variable.set(self._variables.freezer.thaw(value, remaining))
            hidden = self._place_spies()
            following = constants if self.follows_constants else contextlib.nullcontext()
            with known_values, following, SymbolicLengths(), Traceable(), watcher, known_sizes:
                result = model(*args, **kwargs)
            self.constant_inputs.refuse_writes(inputs, constants)
            watcher.refuse_caught_errors(self._name)
            with for_real():
                kept = self._note_changes(before, hidden, stand_ins)
        finally:
            watcher.errors.clear()
            with for_real():
                before.restore()
        results = watcher.substituted(
            self._flattened(arguments.outcome(with_pytorchs_sequences(result)))
        )
        pairs = zip(keys_of(self.phase), held, strict=True)
        self.used = {variable for (variable, _), tensor in pairs if id(tensor) in watcher.used}
        return (*results, *kept)

    def _flattened(self, result: Any) -> list[Any]:
        paths, tree = pytree.tree_flatten_with_path(result)
        leaves, results = [], []
        for path, leaf in paths:
            name = "output" + pytree.keystr(path).removeprefix(
                ".result" if tree.type is Outcome else ""
            )
            if isinstance(leaf, (torch.Tensor, *SYMBOLIC_TYPES)):
                results.append(leaf)
            elif not isinstance(leaf, (*CONSTANT_TYPES, complex)):
                raise PorosError(
                    f"{name} of {self._name} is a {type(leaf).__name__}; return tensors, numbers, "
                    "and lists, tuples, dicts and plain objects of them"
                )
            leaves.append(leaf if isinstance(leaf, (*CONSTANT_TYPES, complex)) else Slot(name))
        self.outputs = Layout(tree, tuple(leaves))
        return results

    def _place_spies(self) -> set[Variable]:
        """Puts spies in the spied variables, and gives those that now hold one.

        A collection's spy goes wherever the collection is held.
        """
        hidden = set()
        for variable in self._spied:
            spy = Spy(functools.partial(self.reads.__setitem__, variable))
            target, is_whole = variable.holder.target, variable.key is None
            places: Sequence[Variable | None]
            places = self._variables.reachable.referrers[id(target)] if is_whole else [variable]
            if isinstance(variable.holder, RandomState):
                places = self._variables.reachable.holders_of_methods(target)
            for place in filter(None, places):
                if isinstance(variable.holder, RandomState):
                    place.set(GeneratorSpy(place.get(), spy))
                elif not is_whole or place.get() is target:
                    place.set(spy)
                else:
                    continue
                hidden.add(place)
        return hidden

    def _note_changes(
        self, before: Snapshot, hidden: Set[Variable], stand_ins: Mapping[int, Any]
    ) -> list[torch.Tensor]:
        """Fills `after` and `aliases`, and gives the tensors of `after`."""
        kept: list[torch.Tensor] = []
        for variable in dict.fromkeys([*self.phase, *before.changes()]):
            old, new = before.values[variable.holder].get(variable.key), variable.get()
            if holds_a_size(variable.key):
                if not holds_tensors(new):
                    continue
                variable = Variable(variable.holder, SizeKey(variable.key))
            is_updated_in_place = stand_ins.get(id(old), MISSING) is new is not MISSING
            is_ignored = variable in hidden or is_updated_in_place or _is_pytorchs_own(variable)
            if variable in self.phase or not is_ignored:
                self.after[variable], tensors = self._variables.freezer.freeze(new)
                kept += [stand_ins.get(id(each), each) for each in tensors]
        sharing: dict[int, set[Key | int]] = collections.defaultdict(set)
        for key, tensor in zip(keys_of(self.after), kept, strict=True):
            sharing[storage_id(tensor)].add(key)
        for holder, values in before.values.items() if kept else ():
            for name, tensor in values.items():
                if isinstance(tensor, torch.Tensor) and Variable(holder, name) not in self.after:
                    storage = storage_id(stand_ins.get(id(tensor), tensor))
                    if storage in sharing:
                        real = self._variables.snapshot.values[holder][name]
                        sharing[storage].add(storage_id(real))
        self.aliases = [group for group in sharing.values() if len(group) > 1]
        return kept

    def _watch_sizes(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor, declared in zip(tensors, self._signature.inputs.values(), strict=True):
            for size, ours in zip(tensor.shape, declared.shape, strict=True):
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self.env, theirs = size.node.shape_env, size.node.expr
                    low, _, high = self._signature.ranges[ours]
                    declare_symbol(self.env, theirs, max(low, 1), self.sizes[ours], high)
                    self.rename[theirs] = ours
                    skip_fake_cache(tensor)
                    self.recorder = self.recorder or GuardRecorder(self.env, self._note_fixed_size)

    def _stop_at_constant(self) -> None:
        self.reads_a_constant = True
        raise RuntimeError("the trace reads a constant")

    def _note_fixed_size(self) -> None:
        """Ends the trace at a loop over a dynamic size, which may take minutes to unroll."""
        if self.stops_at_fixed_size and self.recorder and self.fixed is None:
            ranges = self._signature.ranges
            guards = self.recorder.guards(self.rename, ranges)
            certain = [each for each in guards[:-1] if not each.inside_op]
            self.fixed = fixed_size([*certain, *guards[-1:]], ranges)
            if self.fixed:
                raise RuntimeError(f"the trace needs {self.fixed.guard}")
        if self.stops_at_conversion and (frame := origin.users_frame()) and is_converting(frame):
            self.is_fixed_by_conversion = True
            raise RuntimeError("the trace takes a dynamic size as a plain number")


def _is_pytorchs_own(variable: Variable) -> bool:
    """Whether it is a recurrent layer's list of its weights, which each trace renews."""
    return any(name in str(variable) for name in RECURRENT_CACHES)
