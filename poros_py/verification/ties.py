"""Finds the ops whose order among equal values decides the result.

An engine keeps equals in the order of their indices. PyTorch's top-k and sort promise no order.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from poros_py.graph.metadata import key_of
from poros_py.graph.types import all_nodes
from poros_py.graph.variant import Variant
from poros_py.options import Options
from poros_py.verification.emulation import InPyTorch, Op
from poros_py.verification.judge import Finding, Judge

aten = torch.ops.aten


def _sort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Any:
    return _sort(x, dim, descending)[1]


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(each.narrow(dim, 0, k) if x.ndim else each for each in _sort(x, dim, largest))


_STABLE: dict[Any, Any] = {
    aten.sort.default: _sort,
    aten.argsort.default: _argsort,
    aten.topk.default: _topk,
}


def deciding_ties(variant: Variant, options: Options, finding: Finding, judge: Judge) -> list[Node]:
    """The engines' ops that meet equals, if their order moves the result past the tolerance."""
    in_engines = {key for spec in finding.executable.program.engines for key in spec.keys}
    nodes = {key_of(node): node for node in all_nodes(variant.graph)}
    keys = {key for key in in_engines if nodes[key].target in _STABLE}
    if not keys:
        return []
    tied: set[int] = set()
    is_stable = True

    def ordered(op: Any, key: int, /, *args: Any, **kwargs: Any) -> Any:
        own = op(*args, **kwargs)
        if not is_stable:
            return own
        ours = _STABLE[op](*args, **kwargs)
        if not torch.equal(*(x if isinstance(x, Tensor) else x[1] for x in (own, ours))):
            tied.add(key)
        return ours

    def wrap(node: Node) -> Op | None:
        is_in_engine = node.target in _STABLE and key_of(node) in keys
        return functools.partial(ordered, node.target, key_of(node)) if is_in_engine else None

    model = InPyTorch(variant, options, wrap)
    in_order = model.result(finding.trial)
    is_stable = False
    is_decisive = tied and judge.excess(finding.trial, in_order, model.result(finding.trial)) > 1
    return [nodes[key] for key in sorted(tied)] if is_decisive else []
