"""Verifies detectors, in which a rounding error can change the choice and the order of boxes.

NMS is the same code in the source and in the compiled model. So its operands are compared, and the
compiled model goes on from the source's boxes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from poros_py.frontends.paddle.custom_ops.intercepting import INTERCEPTOR
from poros_py.graph.torch_private import pytree

NEAR_TIE = 1e-3
"""Rows whose scores are this close, relatively, in either result may change places."""
_SCORE, _COLUMNS = 1, 6
"""Paddle's detectors give rows of label, score and box."""


class _Call(NamedTuple):
    kind: tuple[Any, ...]
    """The op, its settings and its operands' shapes."""
    operands: list[Tensor]
    results: Any


class Detections:
    """Wraps the run of the source, and then each run of the compiled model on the same inputs."""

    def __init__(self, framework: str) -> None:
        self._may_rank = framework == "Paddle"
        self._calls: list[_Call] = []
        self._result: Any = None

    def expected(self, run: Callable[[], Any]) -> Any:
        def note(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            results = function(*arguments)
            self._calls.append(_Call(*_split(function, arguments), _cloned(results)))
            return results

        self._result = _intercepting(note, run)
        return self._observed(self._result, {})

    def actual(self, run: Callable[[], Any]) -> Any:
        seen: dict[int, list[Tensor]] = {}

        def answer(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
            kind, operands = _split(function, arguments)
            # Lowering may reorder independent calls, and drop those that nothing uses.
            open_ = [i for i, call in enumerate(self._calls) if call.kind == kind and i not in seen]
            if not open_:
                return function(*arguments)
            index = min(open_, key=lambda i: _distance(operands, self._calls[i].operands))
            seen[index] = operands
            results = _cloned(self._calls[index].results)
            return pytree.tree_map(lambda x: x.to(operands[0].device), results)

        result = _intercepting(answer, run)
        return self._observed(in_order_of(result, self._result) if self._may_rank else result, seen)

    def _observed(self, result: Any, seen: dict[int, list[Tensor]]) -> Any:
        operands = [seen.get(index, call.operands) for index, call in enumerate(self._calls)]
        return {"result": result, "operands of NMS": operands} if operands else result


def in_order_of(actual: Any, expected: Any) -> Any:
    """The results, with detections whose scores nearly tie put in the expected order."""
    ours, tree = pytree.tree_flatten(actual)
    for got, wanted in zip(ours, pytree.tree_leaves(expected), strict=False):
        if _is_detections(got) and _is_detections(wanted) and got.shape == wanted.shape:
            order = _matching(got.cpu(), wanted.cpu())
            # Masks and indices have a row for each detection.
            is_per_row = [isinstance(x, Tensor) and x.shape[:1] == order.shape for x in ours]
            moved = [x[order] if per else x for x, per in zip(ours, is_per_row, strict=True)]
            return pytree.tree_unflatten(moved, tree)
    return actual


def _is_detections(x: Any) -> bool:
    is_rows = isinstance(x, Tensor) and x.shape[1:] == (_COLUMNS,) and len(x) > 0
    return is_rows and x.is_floating_point() and bool((x[:, 0] == x[:, 0].round()).all())


def _matching(got: Tensor, wanted: Tensor) -> Tensor:
    """For each wanted row, the position of the nearest row that nearly ties with the one there."""
    order = torch.arange(len(got))
    scale = wanted.abs().amax(0).clamp(min=1e-6)
    wrong = order[((got - wanted).abs() / scale).amax(1) > NEAR_TIE]
    free = torch.ones_like(wrong, dtype=torch.bool)
    scores = torch.stack([got[:, _SCORE], wanted[:, _SCORE]])
    for row in wrong:
        is_tied = free & torch.isclose(scores[:, wrong], scores[:, row, None], NEAR_TIE, 0).any(0)
        if not is_tied.any():
            return torch.arange(len(got))
        gaps = ((got[wrong] - wanted[row]).abs() / scale).amax(1)
        nearest = gaps.masked_fill(~is_tied, torch.inf).argmin()
        order[row], free[nearest] = wrong[nearest], False
    return order


def _intercepting(interceptor: Callable[..., Any], run: Callable[[], Any]) -> Any:
    token = INTERCEPTOR.set(interceptor)
    try:
        return run()
    finally:
        INTERCEPTOR.reset(token)


def _split(function: Any, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[Tensor]]:
    kind = (function, *(x.shape if isinstance(x, Tensor) else x for x in arguments))
    return kind, [x.clone() for x in arguments if isinstance(x, Tensor)]


def _cloned(results: Any) -> Any:
    return pytree.tree_map(Tensor.clone, results)


def _distance(ours: list[Tensor], theirs: list[Tensor]) -> float:
    gaps = (a.cpu().double() - b.cpu().double() for a, b in zip(ours, theirs, strict=True))
    return sum(float(gap.nan_to_num(0, 0, 0).abs().sum()) for gap in gaps)
