"""A model's weights, in an order that does not depend on how its code is arranged."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from poros_py.graph.metadata import names_of
from poros_py.inspection.divergence.operands import SELECTING, family, uses
from poros_py.inspection.divergence.steps import CASTS, Step
from poros_py.inspection.divergence.trace import Trace

_PASSING = SELECTING | {"cat", "expand", "expand_as", "getitem", "repeat"}
_TRANSPOSING = ("t", "transpose", "permute", "mT", "numpy_T", "swapaxes")
_ROLES_BY_NAME = {"running_mean": "mean", "running_var": "variance"}


class Slot(NamedTuple):
    name: str
    role: str
    value: Tensor
    is_input_first: bool = False
    """Whether it is a matrix that is stored as [in, out]."""

    @property
    def upright(self) -> Tensor:
        """The value, with a matrix as [out, in]."""
        return self.value.T if self.is_input_first else self.value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a partner must have too. A 1x1 kernel has that of a matrix."""
        sizes = tuple(size for size in self.upright.shape if size != 1)
        return sizes if self.is_kernel else (self.value.numel(),)

    @property
    def is_kernel(self) -> bool:
        return self.role in ("kernel", "table")


def slots_of(trace: Trace) -> list[Slot]:
    found: dict[str, Slot] = {}
    for step in _in_order_of_operands(trace):
        if _passes_on(step):
            continue
        for use in uses(step):
            for weight, is_transposed in _weights_behind(use.operand, False):
                name, is_matrix = names_of(weight.node)[0], weight.value.ndim == 2
                role = _ROLES_BY_NAME.get(name.rpartition(".")[2], use.role)
                turned = is_matrix and role == "kernel" and use.is_input_first != is_transposed
                found.setdefault(name, Slot(name, role, weight.value, turned))
    return list(found.values())


def _passes_on(step: Step) -> bool:
    return not step.is_live and (step.is_view or step.name in CASTS or step.name in _PASSING)


def _weights_behind(step: Step, is_transposed: bool) -> Iterator[tuple[Step, bool]]:
    if step.name == "weight" and names_of(step.node):
        yield step, is_transposed
    elif _passes_on(step):
        is_identity = step.name == "permute" and list(step.args[1]) == [0, 1]
        flips = step.name in _TRANSPOSING and not is_identity
        for operand in step.operands:
            yield from _weights_behind(operand, is_transposed != flips)


def _in_order_of_operands(trace: Trace) -> Iterator[Step]:
    """Depth first from the outputs, so that it matters not which of two branches runs first.

    The operands of a sum or a product may be written either way round: the deeper goes first.
    """
    depth: dict[Step, tuple[int, int]] = {}
    for step in trace.steps:
        kernels, bends = max((depth[each] for each in step.operands), default=(0, 0))
        has_kernel = any(use.role == "kernel" for use in uses(step))
        is_affine = step.is_view or step.name in _PASSING or family(step) in ("add", "mul")
        bends += step.is_live and not is_affine and not has_kernel and step.name != "input"
        depth[step] = kernels + has_kernel, bends
    seen: set[Step] = set()
    pending = [(step, False) for step in reversed(trace.outputs)]
    while pending:
        step, is_done = pending.pop()
        if is_done:
            yield step
        elif step not in seen:
            seen.add(step)
            operands = list(step.operands)
            if step.name in ("add", "mul"):
                operands.sort(key=lambda x: (depth[x], x.is_live, -x.index), reverse=True)
            pending += [(step, True), *((each, False) for each in reversed(operands))]
    yield from (step for step in trace.steps if step not in seen)
