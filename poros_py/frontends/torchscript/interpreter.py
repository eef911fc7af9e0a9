"""Runs a program as PyTorch calls. Control flow is followed where it is known, else recorded."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from poros_py.errors import PorosError, first_line
from poros_py.frontends.control_flow import decided
from poros_py.frontends.stand_ins import Irreconcilable, Size, depends_on_data, range_of
from poros_py.frontends.torchscript import block_state
from poros_py.frontends.torchscript.aliases import Aliases
from poros_py.frontends.torchscript.primitives import Raised
from poros_py.frontends.torchscript.program import IF, LOOP, Block, Step
from poros_py.frontends.torchscript.scalars import all_of, at_least_zero
from poros_py.frontends.torchscript.values import Pile, Refusal, ScriptList
from poros_py.graph.origin import coming_from
from poros_py.graph.torch_private import assert_scalar, is_recording

MAX_UNROLLED = 1024
"""Iterations in one call, of all loops together. Further ones are recorded as a loop."""
MAX_FORKS = 5
"""How many branches in a row may each get their own copy of the code that follows them."""
_MAX_PEELED = 2
_ENDLESS = 2**62

Slots = dict[int, Any]


class _AlwaysRaises(Exception):
    def __init__(self, side: int, error: Raised) -> None:
        self.side, self.error = side, error


class Interpreter:
    """Runs a program's steps for one call."""

    def __init__(self) -> None:
        self._aliases = Aliases()
        self._calls = itertools.count()
        self._unrolled = 0
        self._forks = 0
        self._sometimes_one: list[tuple[Step, Size]] = []

    def finish(self, visible: Any) -> None:
        """Checks what only the end of the call shows. The caller can read `visible`."""
        self._aliases.note_read(visible)
        for step, size in self._sometimes_one:
            # To broadcast a size that depends on data, PyTorch assumes that it is not 1.
            if 1 not in range_of(size):
                raise PorosError(
                    f"{_named(step)} cannot be compiled: a size is 1 on one side only, and is "
                    "broadcast later; expand the tensor inside the branch"
                )

    def run(self, block: Block, slots: Slots, arguments: Sequence[Any] = ()) -> list[Any]:
        slots.update(zip(block.inputs, arguments, strict=True))
        for index, step in enumerate(block.steps):
            inputs = [slots[slot] for slot in step.inputs]
            if step.kind == IF:
                results, finished = self._branch(block, index, slots)
                if finished:
                    return list(results)
            elif step.kind == LOOP:
                results = self._loop(step, slots, *inputs)
            else:
                results = self._apply(step, inputs)
            slots.update(zip(step.outputs, results, strict=True))
        return [slots[slot] for slot in block.outputs]

    @contextmanager
    def _at(self, step: Step) -> Iterator[None]:
        try:
            with coming_from(step.kind, step.location, f"call{next(self._calls)}"):
                yield
        except Refusal as error:
            fix = "" if ";" in str(error) else "; rewrite that line, or fix the sizes it depends on"
            raise PorosError(f"{_named(step)} cannot be compiled: {error}{fix}") from error

    def _apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        with self._at(step):
            try:
                if step.kind not in _LOOK_AT_NO_VALUES:
                    self._aliases.note_read(inputs)
                results = step.run(*inputs)
            except Raised as error:
                raise Raised(
                    f"the model raises {error} at {step.location}; give inputs that it accepts"
                ) from None
            except Irreconcilable as error:
                raise Irreconcilable(f"{error} (at {step.location})") from None
            except PorosError:
                raise
            except Exception as error:
                raise _failure(step, error) from error
        if is_recording():
            self._track(step, inputs, results)
        return results

    def _track(self, step: Step, inputs: list[Any], results: Sequence[Any]) -> None:
        for written in (inputs[position] for position in step.writes):
            if isinstance(written, torch.Tensor) or step.kind.startswith("aten::_foreach"):
                self._aliases.note_write(written, step.location)
            elif isinstance(written, ScriptList) and written.shared:
                raise PorosError(
                    f"{_named(step)} changes a list that may or may not be another list too, "
                    "depending on the path taken; copy the list first"
                )
        for value in (*inputs[:1], *results):
            if isinstance(value, ScriptList) and isinstance(pile := value.items, Pile):
                self._aliases.link((pile.data, *pile.copied))
        if step.kind == "aten::__getitem__" and depends_on_data(inputs[1]):
            self._aliases.link((inputs[0], *results))

    def _branch(self, block: Block, index: int, slots: Slots) -> tuple[Sequence[Any], bool]:
        """The results of the branch, or else of the whole block, with True."""
        step, rest = block.steps[index], block.steps[index + 1 :]
        condition = slots[step.inputs[0]]
        with self._at(step):
            taken = decided(condition)
        if taken is not None:
            return self.run(step.blocks[not taken], slots), False
        may_fork = bool(rest) and self._forks < MAX_FORKS
        try:
            return self._record_branch(step, step.blocks, slots, same_sizes=may_fork), False
        except Irreconcilable as error:
            if not may_fork:
                raise _irreconcilable(step, error) from None

        # The two sides cannot meet here, so each goes on by itself to the end of the block.
        joins = [Step(IF + "::join", step.location, b.outputs, step.outputs) for b in step.blocks]
        sides = [
            Block((), (*side.steps, joined, *rest), block.outputs)
            for side, joined in zip(step.blocks, joins, strict=True)
        ]
        self._forks += 1
        try:
            return self._record_branch(step, sides, slots, same_sizes=False), True
        except Irreconcilable as error:
            raise _irreconcilable(step, error) from None
        finally:
            self._forks -= 1

    def _record_branch(
        self, step: Step, sides: Sequence[Block], slots: Slots, same_sizes: bool
    ) -> Sequence[Any]:
        condition = slots[step.inputs[0]]
        free = sorted(sides[0].free_slots() | sides[1].free_slots())
        names = sides[0].attributes() | sides[1].attributes()

        def side(index: int) -> block_state.Block:
            def run(_: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
                try:
                    return self.run(sides[index], dict(zip(free, values, strict=True)))
                except Raised as error:
                    raise _AlwaysRaises(index, error) from None

            return run

        with self._at(step):
            try:
                passed = block_state.BlockState(
                    (), [slots[slot] for slot in free], names, self._aliases, step.location
                )
                results = passed.branch(condition, side(0), side(1), same_sizes)
                self._sometimes_one += [(step, size) for size in passed.sometimes_one]
                return results
            except _AlwaysRaises as raising:
                survivor = sides[1 - raising.side]
                needed = condition if raising.side else torch.sym_not(condition)
                assert_scalar(needed, str(raising.error))
        return self.run(survivor, slots)

    def _loop(
        self, step: Step, slots: Slots, limit: Any, going: Any, *carried: Any
    ) -> Sequence[Any]:
        counter, peeled, values = 0, 0, list(carried)
        endless = isinstance(limit, int) and limit >= _ENDLESS
        while True:
            goes_on = all_of([going, endless or counter < limit])
            if goes_on is False:
                return values
            remaining = 1 if endless or goes_on is not True else limit - counter
            if is_recording() and (
                goes_on is not True or self._unrolled + remaining > MAX_UNROLLED
            ):
                try:
                    state = (counter, going, *values)
                    return self._record_loop(step, slots, None if endless else limit, state)
                except Irreconcilable as error:
                    # The first iterations often give a variable its lasting form.
                    with self._at(step):
                        taken = decided(goes_on) if peeled < _MAX_PEELED else None
                    if taken is None:
                        raise _irreconcilable(step, error) from None
                    if not taken:
                        return values
                    peeled += 1
            self._unrolled += 1
            going, *values = self.run(step.blocks[0], slots, (counter, *values))
            counter += 1

    def _record_loop(
        self, step: Step, slots: Slots, limit: Any, state: Sequence[Any]
    ) -> Sequence[Any]:
        [block] = step.blocks
        free = sorted(block.free_slots())

        def body(carried: Sequence[Any], values: Sequence[Any]) -> Sequence[Any]:
            counter, _, *variables = carried
            try:
                results = self.run(
                    block, dict(zip(free, values, strict=True)), (counter, *variables)
                )
            except Raised as error:
                raise PorosError(str(error)) from None  # It is not certain that the body runs.
            return (counter + 1, *results)

        with self._at(step):
            trips = None if limit is None else at_least_zero(limit - state[0])
            passed = block_state.BlockState(
                state,
                [slots[slot] for slot in free],
                block.attributes(),
                self._aliases,
                step.location,
            )
            return passed.loop(body, limit, trips, step.breaks)[2:]


_LOOK_AT_NO_VALUES = frozenset(
    {"aten::size", "aten::dim", "aten::len", "aten::numel", "prim::dtype", "prim::device"}
)


def _named(step: Step) -> str:
    return f"{step.kind} at {step.location}"


def _irreconcilable(step: Step, error: Irreconcilable) -> PorosError:
    if str(error).startswith("prim::"):
        return error
    return Irreconcilable(
        f"{_named(step)} cannot be compiled: its course varies from call to call, and {error}; "
        "give each variable one type and rank on all paths"
    )


def _failure(step: Step, error: Exception) -> PorosError:
    if "DataDependent" in type(error).__name__:
        return PorosError(
            f"{_named(step)} cannot be compiled: it needs a size or a number that depends on data "
            "or on a loop's count; rewrite that line with tensor ops, or compile for fixed shapes"
        )
    return PorosError(
        f"{_named(step)} fails: {type(error).__name__}: {first_line(error)[:300]}; "
        "check the inputs' shapes and dtypes against that line"
    )
