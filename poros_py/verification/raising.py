"""The steps that raise an op's precision: what each costs, and which rounding it removes."""

import enum
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from poros_py.graph.metadata import key_of
from poros_py.graph.symbols import Sizes
from poros_py.graph.types import tensor_types, type_of
from poros_py.lowering.precision import multiplies, op_name
from poros_py.overrides import Overrides
from poros_py.verification.emulation import Casts
from poros_py.verification.sensitivity import Variance

HEADROOM = 4
"""Once something overflows, so may what is this close to it, on the next input."""
_TERMS_PER_ELEMENT = 200
"""Tensor cores add about so many products in the time that memory takes for one element."""
# fmt: off
_KEEP_VALUES = frozenset({
    "alias", "cat", "chunk", "clone", "contiguous", "detach", "dropout", "expand", "flatten",
    "hardtanh", "max_pool2d", "narrow", "neg", "permute", "relu", "relu6", "reshape", "select",
    "slice", "split", "split_with_sizes", "squeeze", "t", "transpose", "unbind", "unflatten",
    "unsqueeze", "view",
})
# fmt: on


class Level(enum.IntEnum):
    """How an op computes. The value is its time, roughly, over that in fp16."""

    HALF = 1
    FLOAT32 = 2
    """A matmul or convolution still rounds its operands to TF32."""
    EXACT = 7


Step = tuple[int, Level]
"""A captured node's key, and the level to raise it to."""


class Rounding(NamedTuple):
    """One tensor's, with the ops that round it: those that make it, and those that take it."""

    tensor: Node
    makers: frozenset[Node]
    takers: frozenset[Node]
    tf32_takers: frozenset[Node]

    def to_float32(self) -> frozenset[Step]:
        return frozenset((key_of(op), Level.FLOAT32) for op in self.makers | self.takers)

    def to_exact(self) -> frozenset[Step]:
        products = filter(multiplies, self.takers | self.tf32_takers)
        exact = {(key_of(op), level) for op in products for level in (Level.FLOAT32, Level.EXACT)}
        return self.to_float32() | exact


def roundings(ops: Sequence[Node], casts: Casts) -> Iterator[Rounding]:
    """Each rounding once: a view or a ReLU of what is rounded already adds no error."""
    makers: dict[Node, frozenset[Node]] = defaultdict(frozenset)
    passive = {op for op in casts.narrowed if _keeps_values(op)}
    for op in (op for op in ops if op in casts.narrowed):
        sources = [makers[x] for x in op.all_input_nodes] if op in passive else []
        makers[op] = frozenset[Node]().union(*sources) or frozenset({op})
    for tensor in dict.fromkeys(x for op in ops for x in (*op.all_input_nodes, op)):
        if users := tensor.users.keys() - passive:
            takers = frozenset(user for user in users if (tensor, user) in casts.operands)
            rounding = Rounding(tensor, makers[tensor], takers, frozenset(users & casts.in_tf32))
            if any(rounding[1:]):
                yield rounding


def _keeps_values(op: Node) -> bool:
    return op.target is operator.getitem or op_name(op) in _KEEP_VALUES


def overflows(found: Iterable[Rounding], peaks: Mapping[Node, float]) -> dict[int, str]:
    """Why each op is too narrow, by its key. Empty unless something does overflow float16."""
    limit = torch.finfo(torch.float16).max
    large = [(peaks.get(x.tensor, 0.0), x) for x in found if x.makers or x.takers]
    if all(peak <= limit for peak, _ in large):
        return {}
    reasons: dict[int, str] = {}
    for peak, rounding in sorted(large, key=lambda each: each[0] <= limit):
        verb = "overflows" if peak > limit else "nearly overflows"
        for noun, ops in (("result", rounding.makers), ("operand", rounding.takers)):
            for key in sorted(map(key_of, ops)) if peak * HEADROOM > limit else ():
                reasons.setdefault(key, f"its {noun}, {peak:.3g}, {verb} float16")
    return reasons


class Costs:
    """A rough model of an engine's time, good enough to say which ops are cheap to raise."""

    def __init__(self, ops: Sequence[Node], sizes: Sizes) -> None:
        self._work = {op: _work(op, sizes) for op in ops}
        self._by_key: dict[int, float] = defaultdict(float)
        for op, work in self._work.items():
            self._by_key[key_of(op)] += work
        self.products = frozenset(key_of(op) for op in ops if multiplies(op))
        """The keys of the matmuls and convolutions."""

    def of(self, steps: Iterable[Step]) -> float:
        """What the steps add, each to the level below it."""
        more = {Level.FLOAT32: Level.FLOAT32 - Level.HALF, Level.EXACT: Level.EXACT - Level.FLOAT32}
        return sum(self._by_key[key] * more[level] for key, level in steps)

    def total(self, casts: Casts) -> float:
        def level(op: Node) -> Level:
            if op in casts.narrowed:
                return Level.HALF
            return Level.EXACT if multiplies(op) and op not in casts.in_tf32 else Level.FLOAT32

        return sum(work * level(op) for op, work in self._work.items())

    def throughout(self, level: Level) -> float:
        """The time with every op at one level."""
        others = min(level, Level.FLOAT32)
        return sum(work * (level if multiplies(op) else others) for op, work in self._work.items())


def sums_in_fp16(op: Node) -> bool:
    """Whether TensorRT may add its fp16 products in fp16, which `accumulate_fp32` prevents."""
    return multiplies(op) and ("conv" not in op_name(op) or len(type_of(op).shape) == 5)


def terms_of(op: Node, sizes: Sizes) -> int:
    """About how many products a matmul, convolution or attention adds for each result."""
    operands, name = _matrices(op, sizes), op_name(op)
    if len(operands) < 2:
        return operands[0][-1] if operands else 0
    if "conv" in name:
        return math.prod(operands[1][1:])
    if "attention" in name:
        return 2 * operands[1][-2]
    return operands[-2 if "add" in name else 0][-1]


def _work(op: Node, sizes: Sizes) -> float:
    """In elements that are read or written."""
    made = sum(map(math.prod, _shapes(op, sizes)))
    if not multiplies(op):
        return 1.0 if _keeps_values(op) else 1.0 + made
    read = sum(map(math.prod, _matrices(op, sizes)))
    return 1.0 + read + made * (1 + terms_of(op, sizes) / _TERMS_PER_ELEMENT)


def _shapes(node: Node, sizes: Sizes) -> list[tuple[int, ...]]:
    return [x.shape_at(sizes) for x in tensor_types(node) if x.symbols <= sizes.keys()]


def _matrices(op: Node, sizes: Sizes) -> list[tuple[int, ...]]:
    return [shape for x in op.all_input_nodes for shape in _shapes(x, sizes) if len(shape) > 1]


class Cure(NamedTuple):
    steps: frozenset[Step]
    variance: float
    """What they remove, once all are taken."""


def cures(
    found: Iterable[Rounding], variances: Mapping[Node, Variance], costs: Costs
) -> list[Cure]:
    """Those that remove the most error for their time come first."""
    listed = []
    for rounding in found:
        variance = variances.get(rounding.tensor, Variance())
        listed.append(Cure(rounding.to_exact(), variance.in_tf32))
        if steps := rounding.to_float32():
            listed.append(Cure(steps, variance.beyond_tf32))
    worth: dict[Step, float] = defaultdict(float)
    for cure in listed:
        share = cure.variance / costs.of(cure.steps)
        for step in cure.steps:
            worth[step] += share
    return sorted(
        listed, key=lambda cure: (-min(map(worth.__getitem__, cure.steps)), -cure.variance)
    )


def taken(
    overrides: Overrides, steps: Iterable[Step], reason: Callable[[int], str], costs: Costs
) -> Overrides:
    """The overrides after the steps, with a reason for each key."""
    levels = dict(sorted(steps))
    rounded = {key for key in costs.products if levels.get(key) is Level.FLOAT32}
    overrides = overrides.with_tf32({key: reason(key) for key in rounded})
    return overrides.with_float32({key: reason(key) for key in levels.keys() - rounded})
