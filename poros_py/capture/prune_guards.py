"""Finds the guards that a graph does not need.

An op asks many questions of sizes only to choose strides or a kernel. Its node is right whatever
the answers, as long as the shapes that were traced for it are. So such a guard is dropped if the
traced shapes hold at the smallest and the largest sizes that break it.
"""

import functools
import math
from collections import Counter
from collections.abc import Sequence, Set
from typing import Any

import torch
from torch.fx import Graph, Node

from poros_py.graph.evaluation import run_graph
from poros_py.graph.guards import Guard, all_hold, probe_points
from poros_py.graph.metadata import attribute_of
from poros_py.graph.symbols import Ranges, Sizes, evaluate
from poros_py.graph.torch_private import fake_mode, pytree, quiet_fake_failures
from poros_py.graph.types import TensorType, type_of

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


def prune_guards(
    guards: Sequence[Guard], graphs: Sequence[Graph], ranges: Ranges
) -> tuple[Guard, ...]:
    if not any(guard.inside_op for guard in guards):
        return tuple(guards)
    certain = [guard for guard in guards if not guard.inside_op]
    points = [sizes for sizes in probe_points(ranges) if all_hold(certain, sizes)]
    points.sort(key=lambda sizes: math.prod(sizes.values()))
    # Guards that the same points break stand or fall together. Ties, likely needed, go first.
    groups: dict[frozenset[int], list[Guard]] = {}
    doubtful = (guard for guard in guards if guard.inside_op)
    for guard in sorted(doubtful, key=lambda guard: not guard.ties_two_sizes):
        breaking = frozenset(index for index, sizes in enumerate(points) if not guard.holds(sizes))
        groups.setdefault(breaking, []).append(guard)
    broken_at = Counter(index for breaking in groups for index in breaking)
    failures: set[int] = set()

    @functools.cache
    def shapes_hold(index: int) -> bool:
        if not all(_shapes_hold(graph, points[index]) for graph in graphs):
            failures.add(index)
        return index not in failures

    def is_redundant(witnesses: Set[int]) -> bool:
        if all(map(shapes_hold, {min(witnesses), max(witnesses)})):
            return True
        # Another guard may be to blame, so ask again where fewest others are broken.
        fewest = min(broken_at[index] for index in witnesses)
        cleanest = {index for index in witnesses if broken_at[index] == fewest}
        return all(map(shapes_hold, {min(cleanest), max(cleanest)})) and not cleanest & failures

    excluded: set[int] = set()
    redundant = []
    for breaking in filter(None, groups):
        if not breaking <= excluded and is_redundant(breaking - excluded):
            redundant.append(breaking)
        else:
            excluded |= breaking
    # A failure that no needed guard accounts for leaves all that it breaks under suspicion.
    unexplained = failures - excluded
    dropped = {guard for each in redundant if not each & unexplained for guard in groups[each]}
    return tuple(guard for guard in guards if guard not in dropped)


def _shapes_hold(graph: Graph, sizes: Sizes) -> bool:
    def check(node: Node, value: Any) -> None:
        pairs = zip(pytree.tree_leaves(type_of(node)), pytree.tree_leaves(value), strict=True)
        for traced, tensor in pairs if type_of(node) is not None else ():
            if isinstance(traced, TensorType):
                for dim, size in zip(traced.shape, tensor.shape, strict=True):
                    known = isinstance(dim, int) or dim.free_symbols <= sizes.keys()
                    if known and isinstance(size, int) and evaluate(dim, sizes) != size:
                        raise ValueError(f"{node} has another shape")

    def fake(mode: Any, node: Node) -> Any:
        # An op on real tensors alone would run, and may write to the model's state.
        return pytree.tree_map_only(torch.Tensor, mode.from_tensor, attribute_of(node))

    try:
        with quiet_fake_failures(), fake_mode() as mode, torch.no_grad():
            types = map(type_of, graph.find_nodes(op="placeholder"))
            inputs = [torch.empty(each.shape_at(sizes), dtype=each.dtype) for each in types]
            run_graph(graph, inputs, sizes, check, _EVERY_BLOCK_ONCE, functools.partial(fake, mode))
    except Exception:
        return False
    return True
