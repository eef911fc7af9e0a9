"""Keeps sizes and values symbolic through `int`, `float`, `len` and a `range` with a step.

Python makes each of these give a plain number, which would fix a size or need a tensor's values.
So the model's functions call other ones for a while. Other uses of the names are left as they are.
"""

import builtins
import contextlib
import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from poros_py.capture.reachable import Reachable
from poros_py.capture.torch_private import is_fake

_IS_CALLED = 1
"""The bit of LOAD_GLOBAL's argument which says that a call follows. The rest is an index."""
_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _converted(plain: type, symbolic: Any, /, *args: Any, **kwargs: Any) -> Any:
    value = args[0] if len(args) == 1 and not kwargs else None
    if is_fake(value):
        value = (value.long() if plain is int or value.dtype == torch.bool else value).item()
        return symbolic(value)
    return (
        symbolic(value) if type(value) in (torch.SymInt, torch.SymFloat) else plain(*args, **kwargs)
    )


def _len(value: Any) -> Any:
    return value.shape[0] if is_fake(value) and value.ndim else len(value)


def _range(*limits: Any) -> Sequence[Any]:
    """Fixes how many values there are, and no more, as a loop over chunks needs."""
    is_symbolic = set(map(type, limits)) - {int} == {torch.SymInt}
    if len(limits) != 3 or not is_symbolic or not limits[2] > 0:
        return range(*limits)
    start, stop, step = limits
    count = int(torch.sym_max((stop - start + step - 1) // step, 0))
    if type(start) is type(step) is int:
        return range(start, start + count * step, step)
    return [start + turn * step for turn in range(count)]


def _isinstance(value: Any, kinds: Any) -> bool:
    """A symbolic number is also what it would be in a real call."""
    return isinstance(value, kinds) or isinstance(_PLAIN.get(type(value), value), kinds)


_STAND_INS = {
    "int": functools.partial(_converted, int, torch.sym_int),
    "float": functools.partial(_converted, float, torch.sym_float),
    "len": _len,
    "range": _range,
    "isinstance": _isinstance,
}


def converts(code: CodeType) -> bool:
    """Whether the code calls one of the functions that have to give a plain number."""
    return any(each.argval != "isinstance" for each in _calls(code))


def is_converting(frame: FrameType) -> bool:
    """Whether the frame is in a call of one of those functions right now."""
    line, _, column, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
    return (line, column) in map(_start, _calls(frame.f_code))


@contextlib.contextmanager
def symbolic_conversions(reachable: Reachable) -> Iterator[None]:
    # They stay for good, under names that no code can spell: another thread may be in mid-call.
    vars(builtins).update((f"poros {name}", each) for name, each in _STAND_INS.items())
    functions = [each for each in reachable.objects.values() if type(each) is FunctionType]
    before = {each: each.__code__ for each in functions if each.__code__ in reachable.code}
    try:
        for function, code in before.items():
            function.__code__ = _redirected(
                code, frozenset(_STAND_INS.keys() & function.__globals__)
            )
        yield
    finally:
        for function, code in before.items():
            function.__code__ = code


def _calls(code: CodeType) -> list[dis.Instruction]:
    if _STAND_INS.keys().isdisjoint(code.co_names):
        return []
    instructions = list(dis.get_instructions(code))
    with_steps = {_start(each) for each in instructions if (each.opname, each.arg) == ("CALL", 3)}
    return [
        each
        for each in instructions
        if each.opname == "LOAD_GLOBAL" and each.argval in _STAND_INS
        if (each.arg or 0) & _IS_CALLED and (each.argval != "range" or _start(each) in with_steps)
    ]


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    place = instruction.positions
    return place and (place.lineno, place.col_offset)


def _redirected(code: CodeType, shadowed: frozenset[str]) -> CodeType:
    """The code, calling the stand-ins but for those names that its module defines itself."""
    names = (*code.co_names, *(f"poros {name}" for name in _STAND_INS))
    instructions = bytearray(code.co_code)
    for call in _calls(code) if len(names) <= 128 else ():  # More need a wider instruction.
        if call.argval not in shadowed:
            instructions[call.offset + 1] = names.index(f"poros {call.argval}") << 1 | _IS_CALLED
    constants = (_redirected(x, shadowed) if type(x) is CodeType else x for x in code.co_consts)
    return code.replace(co_code=bytes(instructions), co_names=names, co_consts=tuple(constants))
