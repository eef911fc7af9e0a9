"""Finds whether a model magnifies the rounding of its own dtypes, which no engine can reproduce."""

import bisect
import functools
from statistics import fmean
from typing import Any

import torch
from torch.fx import Node

from poros_py.graph.metadata import key_of
from poros_py.graph.variant import Variant
from poros_py.lowering.precision import multiplies
from poros_py.options import Options
from poros_py.verification.emulation import InPyTorch, Op
from poros_py.verification.judge import Judge
from poros_py.verification.samples import SEED
from poros_py.verification.trial import Trial

DRAWS = 3
"""A few elements may decide the result's error, so one draw of the noise says little."""
_TRUE_FLOAT32 = 2.0**-22
"""The relative error of a float32 matmul that is made of TF32 parts."""


class Conditioning:
    """Runs the captured graph in PyTorch, as if matmuls and convolutions added in another order."""

    def __init__(self, variant: Variant, options: Options, trial: Trial, judge: Judge) -> None:
        self._trial, self._judge = trial, judge
        self._model = InPyTorch(variant, options, self._wrap)
        self._keys, self._start = self._model.keys, 0
        self._generator = torch.Generator(self._model.device)
        self._end = max(self._keys, default=0) + 1
        self._undisturbed = self._result(self._end)

    def excess(self, start: int = 0) -> float:
        """How far the result moves, over what is allowed, with the ops from the key `start` on."""
        results = (self._result(start, SEED + draw) for draw in range(DRAWS))
        return fmean(self._judge.excess(self._trial, each, self._undisturbed) for each in results)

    def start_for(self, aim: float) -> int:
        """The first key from which on the ops may round otherwise, for an excess within the aim."""
        count = bisect.bisect_left(self._keys, True, key=lambda key: self.excess(key) <= aim)
        return [*self._keys, self._end][count]

    def _result(self, start: int, seed: int = SEED) -> Any:
        self._start = start
        self._generator.manual_seed(seed)
        return self._model.result(self._trial)

    def _wrap(self, node: Node) -> Op | None:
        disturbed = functools.partial(self._disturbed, node.target, key_of(node))
        return disturbed if multiplies(node) else None

    def _disturbed(self, op: Any, key: int, /, *args: Any, **kwargs: Any) -> Any:
        y = op(*args, **kwargs)
        if key < self._start or not isinstance(y, torch.Tensor) or not y.is_floating_point():
            return y
        size = y.float().nan_to_num(0, 0, 0).abs()
        noise = torch.randn(y.shape, generator=self._generator, device=y.device)
        unit = _TRUE_FLOAT32 if y.dtype == torch.float32 else torch.finfo(y.dtype).eps / 2
        # A sum that cancels keeps the error of its terms.
        return (y + noise * (size + size.mean()) * unit).to(y.dtype)
