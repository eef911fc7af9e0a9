"""Pairs the ops of two models, level by level."""

import dataclasses
import difflib
import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set

from poros_py.inspection.records import LEVELS, Op, Row, Status

Levels = Mapping[str, Sequence[Op]]
Pair = tuple[int | None, int | None]

_PLUMBING = ("CAST", "SHUFFLE", "SLICE", "SQUEEZE", "UNSQUEEZE", "CONCATENATION")


def align(a: Levels, b: Levels) -> dict[str, list[Row]]:
    our_kinds, their_kinds = _kinds(a), _kinds(b)
    pairs = {}
    for level in LEVELS:
        loose = our_kinds[level], their_kinds[level]
        strict = [
            [(kind, op.result) for kind, op in zip(kinds, ops, strict=True)]
            for kinds, ops in zip(loose, (a[level], b[level]), strict=True)
        ]
        pairs[level] = _pairs(range(len(a[level])), range(len(b[level])), [strict, loose])
    aten, layers = (
        [_by_parameters(pair, a[level], b[level]) for pair in pairs[level]]
        for level in ("aten", "layers")
    )
    # Two source ops do the same if their layers do, whatever their frameworks call them.
    ours = _source_ops_of([row.a for row in layers if not row.is_alike], a)
    theirs = _source_ops_of([row.b for row in layers if not row.is_alike], b)
    source = []
    for i, j in pairs["source"]:
        are_akin = (
            i is not None and j is not None and our_kinds["source"][i] == their_kinds["source"][j]
        )
        do_the_same = are_akin and i not in ours and j not in theirs
        source.append(Row(i, j, _status((i, j), a["source"], b["source"], do_the_same)))
    return {"source": source, "aten": aten, "layers": layers}


def with_faults(
    rows: Mapping[str, Sequence[Row]], sides: Sequence[tuple[Levels, Set[int]]]
) -> dict[str, list[Row]]:
    """Marks the rows that differ in value, given each side's source ops that are at fault."""
    ours, theirs = (_at_fault(levels, source) for levels, source in sides)
    return {
        level: [
            dataclasses.replace(
                row,
                in_value=(row.a in ours[level] or row.b in theirs[level])
                and (level == "source" or not row.is_alike),
            )
            for row in rows[level]
        ]
        for level in LEVELS
    }


def _at_fault(levels: Levels, source: Set[int]) -> dict[str, Set[int]]:
    """The fault of a folded op shows in the op that it was folded into."""
    hosts = set()
    for position in source:
        while (op := levels["source"][position]).place == "folded" and op.operands:
            position = op.operands[-1]
        hosts.add(position)
    aten = {n for n, op in enumerate(levels["aten"]) if op.parent in hosts}
    layers = {n for n, op in enumerate(levels["layers"]) if op.parent in aten}
    return {"source": source, "aten": aten, "layers": layers}


def _kinds(levels: Levels) -> dict[str, list[str]]:
    """Each op's kind: the main layer that it becomes, since frameworks name ops differently."""
    kinds = {"layers": [op.name for op in levels["layers"]]}
    for level, below in (("aten", "layers"), ("source", "aten")):
        main: dict[int | None, str] = {}
        for op, kind in zip(levels[below], kinds[below], strict=True):
            if op.parent not in main or main[op.parent] in _PLUMBING:
                main[op.parent] = kind
        kinds[level] = [main.get(i, _base_name(op.name)) for i, op in enumerate(levels[level])]
    return kinds


def _base_name(name: str) -> str:
    """The name that `pd_op.relu_`, `aten::relu` and `aten.relu.default` share."""
    return re.split(r"::|\.", name)[:2][-1].strip("_")


def _pairs(
    ours: range, theirs: range, passes: Sequence[Sequence[Sequence[Hashable]]]
) -> Iterator[Pair]:
    """Pairs positions by the keys of each pass in turn, among those that are still left."""
    if not passes or not ours or not theirs:
        yield from itertools.zip_longest(ours, theirs)
        return
    (our_keys, their_keys), *looser = passes
    keys = [our_keys[i] for i in ours], [their_keys[j] for j in theirs]
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, *keys, False).get_opcodes():
        yield from _pairs(ours[i:i_end], theirs[j:j_end], [] if tag == "equal" else looser)


def _by_parameters(pair: Pair, ours: Sequence[Op], theirs: Sequence[Op]) -> Row:
    i, j = pair
    if i is None or j is None:
        return Row(i, j, _status(pair, ours, theirs, False))
    a, b = ours[i], theirs[j]
    differing = tuple(
        name
        for name in {**a.parameters, **b.parameters}
        if a.parameters.get(name) != b.parameters.get(name)
        if a.name == b.name or (name in a.parameters and name in b.parameters)
    )
    return Row(i, j, _status(pair, ours, theirs, a.name == b.name and not differing), differing)


def _status(pair: Pair, ours: Sequence[Op], theirs: Sequence[Op], do_the_same: bool) -> Status:
    i, j = pair
    if i is None or j is None:
        return "only in B" if i is None else "only in A"
    a, b = ours[i], theirs[j]
    if not do_the_same or a.place != b.place:
        return "differs"
    if a.result == b.result:
        return "same"
    taken = [ours[each].result for each in a.operands], [theirs[each].result for each in b.operands]
    return "differs" if taken[0] == taken[1] else "follows"


def _source_ops_of(layers: Sequence[int | None], levels: Levels) -> set[int | None]:
    aten = (levels["layers"][each].parent for each in layers if each is not None)
    return {levels["aten"][each].parent for each in aten if each is not None}
