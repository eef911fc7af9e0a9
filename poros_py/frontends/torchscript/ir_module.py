"""The text of a module's graph, as PyTorch prints it, made the text of a function."""

import collections
import logging
import re

from poros_py.errors import PorosError

Lines = list[tuple[int, str]]
"""Each with its number in the user's text."""

_SELF = re.compile(r"(graph ?\( ?)(%[\w.]+) ?: ?__torch__\.[\w.]+ ?,? ?")
_ATTRIBUTE = re.compile(
    r'(%[\w.]+) ?: ?(.+?) ?= ?prim::GetAttr ?\[ ?name ?= ?"(.*)" ?\] ?\( ?(%[\w.]+) ?\)'
)
_TENSOR_TYPE = re.compile(r"Tensor|\b(?!Dict|NamedTuple)[A-Z]\w*\(")
_VALUE = re.compile(r"%[\w.]*\w")
_CALL = re.compile(r"= ?prim::Call(Method|Function)")
_IDLE = re.compile(r"(%[\w.]+) ?: ?(Function|__torch__[\w.]+grad_mode\.no_grad) ?=")
"""What inlining leaves of a function, and a context manager that changes no result."""
_SHOWN = 4

log = logging.getLogger("poros_py")


def without_module(lines: Lines, name: str) -> Lines:
    """Drops `%self` and its submodules. Text holds no attribute's value, so `training` is false."""
    for number, line in lines:
        if _CALL.search(line):
            raise PorosError(
                f"{name}:{number} calls code that the text does not hold; "
                "print the module's inlined_graph, or give the module itself"
            )
    idle = {found[1] for _, line in lines if (found := _IDLE.match(line))}
    lines = lines[:1] + [each for each in lines[1:] if idle.isdisjoint(_VALUE.findall(each[1]))]
    (first, header), *body = lines
    if not (owner := _SELF.match(header)):
        return lines
    uses = collections.Counter(value for _, line in body for value in _VALUE.findall(line))
    paths, kept = {owner[2]: ""}, [(first, owner[1] + header[owner.end() :])]
    weights: dict[str, int] = {}
    others: dict[str, int] = {}
    for number, line in body:
        read = _ATTRIBUTE.fullmatch(line)
        if read is None or read[4] not in paths:
            kept.append((number, line))
            continue
        value, type, path = read[1], read[2], paths[read[4]] + read[3]
        if type.startswith("__torch__."):
            paths[value] = f"{path}."
        elif type in ("NoneType", "None"):
            kept.append((number, f"{value} : NoneType = prim::Constant()"))
        elif uses[value] == 1:
            continue
        elif (read[3], type) == ("training", "bool"):
            log.warning("poros_py: %s:%d reads %s, which is taken to be false", name, number, path)
            kept.append((number, f"{value} : bool = prim::Constant[value=0]()"))
        else:
            (weights if _TENSOR_TYPE.search(type) else others).setdefault(path, number)
    _refuse(name, "weights", weights, "give the module itself, or a file from torch.jit.save")
    _refuse(
        name, "attributes", others, "print it after torch.jit.freeze, or give the module itself"
    )
    for number, line in kept:
        if not paths.keys().isdisjoint(_VALUE.findall(line)):
            raise PorosError(
                f"{name}:{number} needs a module, which text does not hold; give the module itself"
            )
    return kept


def _refuse(name: str, kind: str, missing: dict[str, int], fix: str) -> None:
    if missing:
        more = f" and {len(missing) - _SHOWN} more" if len(missing) > _SHOWN else ""
        raise PorosError(
            f"{name}:{min(missing.values())}: the module's {kind} are missing, since text does "
            f"not hold their values ({', '.join(list(missing)[:_SHOWN])}{more}); {fix}"
        )
