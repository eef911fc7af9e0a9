"""Finds what a model keeps in Python between calls, and which of it later calls depend on.

A phase is the value of the variables that calls change, less the contents of their tensors. The
model is traced from each phase, at each size, until no call leads to a new one. Most models change
nothing, and one that rebinds a tensor stays in one phase. Two kinds of variables are left out:
caches, which a second call finds as the first would make them, and counters and logs that nothing
uses.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from poros_py.capture.frozen import Frozen
from poros_py.capture.numbering import Numbering
from poros_py.capture.session import Phase, Variables
from poros_py.capture.trace import Trace
from poros_py.capture.variables import RandomState, Variable
from poros_py.errors import PorosError
from poros_py.graph.symbols import Sizes

MAX_PHASES = 8


class StateError(PorosError):
    """The model keeps something between calls that cannot be compiled, at any size."""


class SpyRead(Exception):
    """A trace used variables that were taken for unused. `lines` says where."""

    def __init__(self, lines: dict[Variable, str]) -> None:
        self.lines = lines


class _Again(Exception):
    """Something was learnt that changes what the phases are."""


@dataclass
class Machine:
    """The phases of a model. `traces` and `successors` are by phase, and then by size."""

    sizes: Sequence[Sizes]
    phases: list[Phase]
    traces: list[list[Trace]] = field(default_factory=list)
    successors: list[list[int]] = field(default_factory=list)

    @property
    def all_traces(self) -> list[Trace]:
        return [trace for row in self.traces for trace in row]


class Explorer:
    """Finds the phases of one model. `trace` traces one call, with spies in some variables."""

    def __init__(
        self, name: str, variables: Variables, trace: Callable[[Sizes, Phase, Set[Variable]], Trace]
    ) -> None:
        self._name, self._variables, self._trace_anew = name, variables, trace
        self._traces: dict[Any, Trace] = {}
        self._rebound: dict[Variable, None] = {}
        """Variables that change, and that start with tensors in them."""
        self._used: set[Variable] = set()
        self._caches: set[Variable] = set()
        self._no_caches: set[Variable] = set()
        self._spied = set(variables.reachable.iterators)
        self._reads: dict[Variable, str] = {}

    def explore(self, sizes: Sequence[Sizes]) -> Machine:
        while True:
            try:
                return self._explore(sizes)
            except _Again:
                continue
            except SpyRead as read:
                self._give_up_on(read.lines)

    def refusal(self, variable: Variable, problem: str, fix: str) -> StateError:
        line = self._variables.reachable.line_that_changes(variable)
        path = str(variable)
        return StateError(f"{self._name} changes {path} at {line}, {problem}; {fix}")

    def _explore(self, all_sizes: Sequence[Sizes]) -> Machine:
        start = self._phase({each: self._initial(each) for each in self._rebound})
        machine, positions = Machine(all_sizes, [start]), {self._identity(start): 0}
        histories = [[start]]
        for phase, history in zip(machine.phases, histories, strict=False):  # Both grow meanwhile.
            machine.traces.append([self._trace(sizes, phase) for sizes in all_sizes])
            machine.successors.append([])
            for sizes, trace in zip(all_sizes, machine.traces[-1], strict=True):
                self._learn_from(trace)
                if phase is start:
                    self._find_caches(trace, sizes)
                following = self._phase(trace.after)
                self._spy_on([k for k, v in following.items() if v.has_dynamic_number], must=True)
                position = positions.setdefault(self._identity(following), len(positions))
                machine.successors[-1].append(position)
                if position == len(machine.phases):
                    machine.phases.append(following)
                    histories.append([*history, following])
                    self._check_drift(histories[-1], is_last=position == MAX_PHASES)
        return machine

    def _trace(self, sizes: Sizes, phase: Phase) -> Trace:
        key = tuple(sizes.items()), frozenset(phase.items()), frozenset(self._spied)
        if key not in self._traces:
            self._traces[key] = self._trace_anew(sizes, phase, self._spied)
        return self._traces[key]

    def _initial(self, variable: Variable) -> Frozen:
        return self._variables.initial(variable)[0]

    def _phase(self, values: Phase) -> Phase:
        """The values that a trace must be given: the others are as the model has them."""
        return {
            variable: value
            for variable, value in values.items()
            if variable not in self._caches and variable not in self._spied
            if not variable.is_memo
            if value.types or value != self._initial(variable)
        }

    def _identity(self, phase: Phase) -> Any:
        """What tells phases apart. The shapes of tensors that no call looks at do not."""
        return frozenset((k, v if k in self._used else v.structure) for k, v in phase.items())

    def _learn_from(self, trace: Trace) -> None:
        known = len(self._rebound), len(self._used), len(self._no_caches)
        self._used |= trace.used
        varying = trace.after.keys() - trace.constant_variables() if trace.after else set()
        for variable in trace.after:
            if variable.is_memo:
                if variable in varying:
                    fix = "call the model once before compiling it, or keep that in an attribute"
                    raise self.refusal(variable, "a cache of inputs or of random numbers", fix)
            elif self._initial(variable).types:
                self._rebound[variable] = None
        self._no_caches |= self._caches & varying
        self._caches -= varying
        if known != (len(self._rebound), len(self._used), len(self._no_caches)):
            raise _Again

    def _find_caches(self, first: Trace, sizes: Sizes) -> None:
        """Leaves out variables that a second call would make as they are, if they were not set."""
        filled = self._phase(first.after)
        constant = (first.constant_variables() & filled.keys()) - self._no_caches if filled else ()
        tables = {k for k in constant if filled[k].types or filled[k].has_dynamic_number}
        if not tables:
            return
        numbering = Numbering([sizes])
        made = {k: n for k, n in first.numbered(numbering, {})[1].items() if k[0] in constant}
        second = self._trace(sizes, filled)
        _, again = second.numbered(numbering, made)
        stable = {k for k in constant if second.after[k] == filled[k]}
        stable -= {key[0] for key, number in made.items() if again.get(key) != number}
        for caches in [stable, stable & tables] if stable & tables else ():
            rest = {k: v for k, v in filled.items() if k not in caches}
            empty = rest | {k: v for k, v in first.before.items() if k in caches}
            warm = second.numbered(numbering, {k: n for k, n in made.items() if k[0] in caches})
            try:
                cold = self._trace(sizes, empty)
            except PorosError:
                continue
            if cold.numbered(numbering, {}) == warm and self._phase(cold.after) == self._phase(
                second.after
            ):
                self._caches |= caches
                raise _Again

    def _check_drift(self, history: Sequence[Phase], is_last: bool) -> None:
        """Tries spies on variables that keep taking new values, and refuses when none is left."""

        def count(variable: Variable, phases: Sequence[Phase]) -> int:
            return len({phase.get(variable, self._initial(variable)) for phase in phases})

        self._spy_on([each for each in history[-1] if count(each, history[-3:]) == 3])
        if is_last:
            raise self._drift(max(history[-1], key=lambda each: count(each, history)), history)

    def _spy_on(self, variables: Sequence[Variable], must: bool = False) -> None:
        if untried := {x for x in variables if x not in self._reads and x not in self._spied}:
            self._spied |= untried
            raise _Again
        if variables and must:
            raise self._drift(variables[0], [])

    def _give_up_on(self, lines: dict[Variable, str]) -> None:
        """Takes the spies out of variables that are used.

        Their namesakes go too, so that a counter in each layer costs one trace in all.
        """
        for variable, line in lines.items():
            alike = {x for x in self._spied if x.key == variable.key and x.key is not None}
            self._reads.update(dict.fromkeys({variable, *alike}, line))
            if variable in self._variables.reachable.iterators:
                raise self._drift(variable, [])
        self._spied -= self._reads.keys()

    def _drift(self, variable: Variable, history: Sequence[Phase]) -> StateError:
        values = [phase[variable] for phase in history if variable in phase]
        where = f" at {self._reads[variable]}" if variable in self._reads else ""
        problem = f"and a later call reads it{where}, which a trace cannot see"
        if isinstance(variable.holder, RandomState):
            problem = f"and uses the random number{where}, which would be compiled in"
            fix = "draw it with torch.rand, or pass it in as a tensor"
        elif values and values[-1].types:
            sizes = [", ".join(map(str, value.types[:3])) or "nothing" for value in values]
            problem += f": in {MAX_PHASES} calls it goes from {sizes[0]} to {sizes[-1]}"
            fix = "give it its full size from the start, or pass it in and return it"
        else:
            fix = "keep it in a tensor, such as torch.tensor(0), or pass it in as one"
        return self.refusal(variable, problem, fix)
