"""Lets a trace pass the model's own checks of a tensor's values, as assertions of the graph.

`assert x.min() >= 0` and `if bad.any(): raise ...` branch on values that a trace lacks. One side
does nothing but raise, so the trace takes the other, and each call checks that it may.
"""

import dis
import functools
import os
from types import CodeType

import sympy
import torch

from poros_py.capture.torch_private import assert_in_graph
from poros_py.graph.origin import users_frame

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_ENDS = ("RETURN", "YIELD", "RERAISE")
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__)
"""They check their parameters and samples in this way."""


def as_if_valid(question: sympy.Basic) -> sympy.Basic | None:
    """Answers a branch of the model's that would otherwise raise. None for any other question."""
    frame = users_frame(also=(_DISTRIBUTIONS,))
    needed = _needed(frame.f_code, frame.f_lasti) if frame else None
    if needed is None or not isinstance(question, sympy.logic.boolalg.Boolean):
        return None
    if not all(symbol.is_integer for symbol in question.free_symbols):
        return None  # Export drops an assertion on a float that `item` gave.
    assert_in_graph(question if needed else sympy.Not(question))
    return sympy.true if needed else sympy.false


@functools.lru_cache(maxsize=256)
def _needed(code: CodeType, offset: int) -> bool | None:
    """The truth value with which the branch at this offset does not raise, if just one does."""
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]

    def starting_at(start: int) -> list[dis.Instruction]:
        return [each for each in instructions if each.offset >= start]

    rest = starting_at(offset)
    branch, *following = rest[1:] if rest[0].opname == "TO_BOOL" else rest
    if not branch.opname.startswith("POP_JUMP") or not branch.opname.endswith(("TRUE", "FALSE")):
        return None
    raises_on_jump = _only_raises(starting_at(branch.argval))
    if raises_on_jump == _only_raises(following):
        return None
    return branch.opname.endswith("TRUE") != raises_on_jump


def _only_raises(instructions: list[dis.Instruction]) -> bool:
    for each in instructions:
        if each.opname == "RAISE_VARARGS":
            return True
        if each.opcode in _JUMPS or each.opname.startswith(_ENDS):
            break
    return False
