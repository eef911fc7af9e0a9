"""Finds the guards that a graph does not need.

An op asks many questions of sizes only to choose strides or a kernel. Its node is right whatever
the answers, as long as the shapes that were traced for it are. So such a guard is dropped if the
traced shapes hold at the smallest and the largest sizes that break it.
"""

import dataclasses
import logging
import math
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.evaluation import run_graph
from poros_py.graph.guards import Guard, all_hold, probe_points
from poros_py.graph.symbols import Sizes, evaluate
from poros_py.graph.torch_private import fake_mode, pytree
from poros_py.graph.types import TensorType, type_of
from poros_py.graph.variant import Variant

_EVERY_BLOCK_ONCE = {
    torch.ops.higher_order.cond: lambda _, then, otherwise, operands: (
        otherwise(*operands),
        then(*operands),
    )[-1],
    torch.ops.higher_order.while_loop: lambda test, body, carried, operands: (
        test(*carried, *operands),
        body(*carried, *operands),
    )[-1],
}


def drop_needless_guards(variant: Variant) -> Variant:
    needed = [guard for guard in variant.guards if not guard.inside_op]
    doubtful = [guard for guard in variant.guards if guard.inside_op]
    if not doubtful:
        return variant
    points = [sizes for sizes in probe_points(variant.ranges) if all_hold(needed, sizes)]
    points.sort(key=lambda sizes: math.prod(sizes.values()))
    groups: dict[frozenset[int], list[Guard]] = {}
    for guard in doubtful:
        breaking = frozenset(index for index, at in enumerate(points) if not guard.holds(at))
        groups.setdefault(breaking, []).append(guard)

    verdicts: dict[int, bool] = {}

    def shapes_hold(index: int) -> bool:
        if index not in verdicts:
            verdicts[index] = _shapes_hold(variant.graph, points[index])
        return verdicts[index]

    excluded: frozenset[int] = frozenset()
    dropped = set()
    for breaking, guards in groups.items():
        if not (witnesses := breaking - excluded):
            continue
        ends = {min(witnesses), max(witnesses)}
        if not all(map(shapes_hold, ends)):
            # Another guard may be to blame, so ask again where fewest others are broken.
            others = {index: sum(index in other for other in groups) for index in witnesses}
            fewest = min(others.values())
            clean = [index for index in witnesses if others[index] == fewest]
            alone = [index for index in ends if not shapes_hold(index) and others[index] == fewest]
            if alone or not all(map(shapes_hold, {min(clean), max(clean)})):
                excluded |= breaking
                continue
        dropped.update(guards)
    kept = tuple(guard for guard in variant.guards if guard not in dropped)
    failures = [points[index] for index, held in verdicts.items() if not held]
    # A failure that no kept guard accounts for leaves all that it breaks under suspicion.
    unexplained = [sizes for sizes in failures if all_hold(kept, sizes)]
    kept = tuple(
        guard
        for guard in variant.guards
        if guard not in dropped or not all(guard.holds(sizes) for sizes in unexplained)
    )
    return dataclasses.replace(variant, guards=kept)


def _shapes_hold(graph: Graph, sizes: Sizes) -> bool:
    def check(node: Node, value: Any) -> None:
        pairs = zip(pytree.tree_leaves(type_of(node)), pytree.tree_leaves(value), strict=True)
        for traced, tensor in pairs if type_of(node) is not None else ():
            if isinstance(traced, TensorType):
                for dim, size in zip(traced.shape, tensor.shape, strict=True):
                    known = isinstance(dim, int) or dim.free_symbols <= sizes.keys()
                    if known and isinstance(size, int) and evaluate(dim, sizes) != size:
                        raise ValueError(f"{node} has another shape")

    # Fake tensors log each failure with its traceback, and failures are expected here.
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with fake_mode(), torch.no_grad():
            types = map(type_of, graph.find_nodes(op="placeholder"))
            inputs = [torch.empty(each.shape_at(sizes), dtype=each.dtype) for each in types]
            run_graph(graph, inputs, sizes, check, _EVERY_BLOCK_ONCE)
    except Exception:
        return False
    finally:
        logger.disabled = was_disabled
    return True
