"""Takes the interpreter's values through a recorded branch or loop.

Recorded blocks are pure functions of flat values. So whatever a block may change, its cells, is
passed in, handed out again, and written back. What it changes, and into what form, shows only once
it has run: then it is traced again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py.frontends import control_flow
from poros_py.frontends.stand_ins import Irreconcilable, Size, depends_on_data, same
from poros_py.frontends.torchscript.aliases import Aliases, ambiguous_write, memory_of
from poros_py.frontends.torchscript.layouts import (
    Layout,
    describe,
    flatten,
    join,
    parts_of,
    rebuild,
)
from poros_py.frontends.torchscript.scalars import all_of
from poros_py.frontends.torchscript.values import Instance, Pile, ScriptList

Values = Sequence[Any]
Block = Callable[[Values, Values], Values]
"""Maps the carried values and the free ones to its results."""

_MAX_ATTEMPTS = 32


class _TraceAgain(Exception):
    pass


class BlockState:
    """The values that pass into and out of a recorded branch or loop.

    `free` are the outer values that the blocks use, and `names` the attributes.
    """

    def __init__(
        self, carried: Values, free: Values, names: frozenset[str], aliases: Aliases, location: str
    ) -> None:
        self._carried, self._free = tuple(carried), tuple(free)
        self._names = names
        self._aliases = aliases
        self._location = location
        self._containers: list[Any] = []
        self._written: list[torch.Tensor] = []
        self._exit: Layout | None = None
        self.sometimes_one: list[Size] = []
        """The sizes of a branch's results that are 1 on one side only."""
        self._find_containers((self._carried, self._free))
        aliases.watching = True

    def branch(self, condition: Any, then: Block, otherwise: Block, same_sizes: bool) -> Values:
        def attempt() -> Values:
            self._begin(repeats=False)
            first: list[Values] = []

            def side(block: Block, stand_ins: Values) -> Values:
                first.append(leaves := self._run(block, stand_ins))
                if same_sizes:
                    _require_same_sizes(first[0], leaves)
                return leaves

            results = control_flow.branch(
                condition, lambda *xs: side(then, xs), lambda *xs: side(otherwise, xs), self._outer
            )
            self.sometimes_one = [
                size
                for leaves in first
                for leaf, result in zip(leaves, results, strict=True)
                if isinstance(leaf, torch.Tensor)
                for own, size in zip(leaf.shape, result.shape, strict=True)
                if same(own, 1) and depends_on_data(size)
            ]
            return results

        return self._settle(attempt)

    def loop(self, body: Block, limit: Size | None, trips: Size | None, breaks: bool) -> Values:
        """Records a loop. The carried values start with the counter and the condition."""

        def goes_on(counter: Any, condition: Any, *rest: Any) -> Any:
            return all_of([condition, limit is None or counter < rest[-1]])

        def attempt() -> Values:
            self._begin(repeats=True)
            state, free = self._outer[: self._state_size], self._outer[self._state_size :]
            results = control_flow.loop(
                goes_on,
                lambda *xs: self._run(body, xs[:-1]),
                state,
                [*free, limit],
                trips=trips,
                may_stop_early=breaks,
            )
            if trips is None or not statically_known_true(all_of([state[1], trips > 0])):
                self._links += [([index], [index]) for index in range(len(state))]
            # What enters one iteration is what left the one before.
            for outputs, inputs in self._links:
                outputs += [index for index in inputs if index < len(state)]
            return results

        return self._settle(attempt)

    def _settle(self, attempt: Callable[[], Values]) -> Values:
        for _ in range(_MAX_ATTEMPTS):
            try:
                return self._leave(attempt())
            except _TraceAgain:
                continue
        raise Irreconcilable("the form of its values does not settle")

    def _begin(self, repeats: bool) -> None:
        self._repeats = repeats
        self._links: list[tuple[list[int], list[int]]] = []
        """Positions among the results, and among the arguments, that may share memory."""
        self._spoilt: dict[int, str] = {}
        cells = [*self._written, *self._containers]
        state = self._state(self._carried)
        self._entry = describe(state, cells)
        if repeats:
            self._entry = self._exit = join(self._exit or self._entry, self._entry, cells)
        self._free_layout = describe(self._free, cells)
        self._outer = [*flatten(self._entry, state, self._aliases), *self._written]
        self._state_size = len(self._outer)
        self._outer += flatten(self._free_layout, self._free, self._aliases)

    def _run(self, block: Block, stand_ins: Values) -> Values:
        inner = self._enter(stand_ins)
        tensors = inner[self._state_size - len(self._written) : self._state_size]
        cells = [*tensors, *self._containers]
        _, *before = self._state(())
        try:
            carried, *contents = rebuild(self._entry, iter(inner), cells)
            self._fill(contents)
            free = rebuild(self._free_layout, iter(inner[self._state_size :]), cells)
            state = self._state(block(carried, free))
            self._find_writes(inner)
            layout = describe(state, cells)
            known, self._exit = self._exit, join(self._exit or layout, layout, cells)
            if known not in (None, self._exit):
                raise _TraceAgain
            leaves = [*flatten(self._exit, state, self._aliases), *tensors]
        finally:
            self._fill(before)
        self._check_aliases(inner, leaves)
        return leaves

    def _enter(self, stand_ins: Values) -> list[Any]:
        """The block's own copy of what it writes to, aliased as the outer values are."""
        inner, groups = [], defaultdict(list)
        for outer, value in zip(self._outer, stand_ins, strict=True):
            inner.append(value.clone() if _among(outer, self._written) else value)
            for memory, own in zip(memory_of(outer), memory_of(inner[-1]), strict=False):
                groups[min(map(id, self._aliases.group(outer)))].append(inner[-1])
                if memory in self._aliases.stale:
                    self._aliases.stale[own] = self._aliases.stale[memory]
        for group in groups.values():
            self._aliases.link(group)
        return inner

    def _find_writes(self, inner: Values) -> None:
        known = len(self._written)
        for outer, value in zip(self._outer, inner, strict=True):
            if self._write_to(value) and isinstance(outer, torch.Tensor):
                self._written += [] if _among(outer, self._written) else [outer]
        if len(self._written) > known:
            self._exit = None
            raise _TraceAgain

    def _write_to(self, value: Any) -> str | None:
        return next(filter(None, map(self._aliases.written.get, memory_of(value))), None)

    def _check_aliases(self, inner: Values, leaves: Values) -> None:
        aliases, first_cell = self._aliases, len(leaves) - len(self._written)
        aliases.note_read(leaves[:first_cell])
        for index, cell in enumerate(leaves[first_cell:]):
            for memory in aliases.stale.keys() & memory_of(cell):
                self._spoilt[index] = aliases.stale[memory]
        positions: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, values in enumerate((leaves, inner)):
            for index, value in enumerate(values):
                if group := aliases.group(value):
                    positions[min(map(id, group))][side].append(index)
        self._links += [link for link in positions.values() if link[0]]
        for outer, value in zip(self._outer, inner, strict=True):
            if aliases.read.intersection(memory_of(value)):
                aliases.read.update(memory_of(outer))
                if self._repeats:
                    aliases.note_read(value)  # The next iteration reads it after the write.
        for outputs, inputs in positions.values() if self._repeats else ():
            for index in outputs:
                others = [i for i in (*outputs, *inputs) if i != index and not self._is_spoilt(i)]
                if others and (location := self._write_to(inner[index])):
                    raise ambiguous_write(location)

    def _is_spoilt(self, position: int) -> bool:
        return position - (self._state_size - len(self._written)) in self._spoilt

    def _leave(self, results: Values) -> Values:
        assert self._exit is not None
        first_cell = len(results) - len(self._written)
        for index, (cell, result) in enumerate(
            zip(self._written, results[first_cell:], strict=True)
        ):
            if cell.dim() != result.dim() or not all(map(same, cell.shape, result.shape)):
                raise Irreconcilable("an in-place op changes a tensor's shape on some paths")
            cell.copy_(result)
            self._aliases.note_write(cell, self._location)
            if index in self._spoilt:
                self._aliases.stale |= dict.fromkeys(memory_of(cell), self._spoilt[index])
        finals = [*results[:first_cell], *self._written]
        for outputs, inputs in self._links:
            linked = [*(finals[i] for i in outputs), *(self._outer[i] for i in inputs)]
            self._aliases.link(linked)
        values, *contents = rebuild(self._exit, iter(results), [*self._written, *self._containers])
        self._fill(contents)
        return tuple(values)

    def _find_containers(self, value: Any) -> None:
        if isinstance(value, tuple | dict | ScriptList | Instance):
            if _among(value, self._containers):
                return
            self._containers += [] if isinstance(value, tuple) else [value]
            for part in parts_of(self._contents(value)).values():
                self._find_containers(part)

    def _contents(self, cell: Any) -> Any:
        if isinstance(cell, ScriptList):
            return ScriptList(cell.items if isinstance(cell.items, Pile) else list(cell.items))
        if isinstance(cell, Instance):
            return {name: value for name, value in cell.attributes.items() if name in self._names}
        return dict(cell) if isinstance(cell, dict) else cell

    def _state(self, values: Values) -> tuple[Any, ...]:
        return (tuple(values), *map(self._contents, self._containers))

    def _fill(self, contents: Values) -> None:
        for container, new in zip(self._containers, contents, strict=True):
            if isinstance(container, ScriptList):
                container.items = new.items
            elif isinstance(container, Instance):
                container.attributes.update(new)
            else:
                container.clear()
                container.update(new)


def _among(value: Any, values: Values) -> bool:
    return any(value is each for each in values)


def _require_same_sizes(first: Values, second: Values) -> None:
    """Raises if sizes that are known on each side would become unknown after the branch."""
    for a, b in zip(first, second, strict=True):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            for m, n in zip(a.shape, b.shape, strict=False):
                if not (same(m, n) or depends_on_data(m) or depends_on_data(n)):
                    raise Irreconcilable("a tensor's size depends on the path taken")
