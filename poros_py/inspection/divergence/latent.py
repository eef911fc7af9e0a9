"""Finds pointwise ops that agree on these inputs only, as ReLU and ReLU6 do below 6."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poros_py.inspection.divergence import measures
from poros_py.inspection.divergence.causes import Comparer
from poros_py.inspection.divergence.operands import family
from poros_py.inspection.divergence.pairing import Pairing
from poros_py.inspection.divergence.sites import place_of
from poros_py.inspection.divergence.steps import Run, Step

_SPREAD = 8
"""The standard deviation of the values that they are tried on."""
_NOTICEABLE = 1e-4


def latent_differences(pairing: Pairing) -> Iterator[str]:
    """Notes on ops that would differ for other values.

    A note for each. They are no divergences, as the model may never make such values.
    """
    comparer, tried = Comparer(pairing), set()
    for step, match in pairing.matches.items():
        ours, theirs = pairing.work(match.a, True), pairing.work(step, True)
        if match.error > pairing.rounding or not (_is_unary(ours) and _is_unary(theirs)):
            continue
        x = pairing.a[ours[0].live_operands[0]]
        texts = comparer.spelled(ours, False), comparer.spelled(theirs, True)
        if texts[0] == texts[1] or texts in tried or not x.is_floating_point():
            continue
        if any(each.weight_names for each in (*ours, *theirs)):
            continue
        tried.add(texts)
        if pairing.agree(x, pairing.b[theirs[0].live_operands[0]]):
            x = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), device="cpu")
            wide = x.double() * _SPREAD
            results = _applied(theirs, pairing.b, wide), _applied(ours, pairing.a, wide)
            if measures.error(*results) > _NOTICEABLE:
                yield (
                    f"A's {texts[0]} and B's {texts[1]} {place_of(theirs[0])} agree on these "
                    "inputs, but would not on all."
                )


def _is_unary(steps: Sequence[Step]) -> bool:
    """Whether they make a pointwise function of one tensor."""
    operands = {x for step in steps for x in step.live_operands}.difference(steps)
    is_pointwise = all(
        family(step) == "clamp" or torch.Tag.pointwise in getattr(step.op, "tags", ())
        for step in steps
    )
    return is_pointwise and len(operands) == 1


def _applied(steps: Sequence[Step], run: Run, x: torch.Tensor) -> Any:
    values: dict[Step, Any] = {steps[0].live_operands[0]: x}
    for step in steps:
        values[step] = run.compute(step, values)
    return values[steps[-1]]
