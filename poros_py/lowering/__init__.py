"""From a captured graph variant to a program. `PASSES` lists what happens, in order."""

from collections.abc import Callable, Iterator, Mapping

from torch.fx import Graph

from poros_py.graph.evaluation import CONTROL_FLOW
from poros_py.graph.metadata import block_of, ranges_of
from poros_py.graph.symbols import Ranges
from poros_py.graph.types import all_nodes, copy_graph
from poros_py.graph.variant import Variant
from poros_py.lowering.affine import fold_affine
from poros_py.lowering.bounding import bound_data_sizes
from poros_py.lowering.legalizer import Legalizer
from poros_py.lowering.mask_positions import put_by_masks
from poros_py.lowering.numbers import count_without_picking, keep_numbers_in_tensors
from poros_py.lowering.padding import pad_for_cat
from poros_py.lowering.precision import apply_precision, mark_arithmetic, resolved
from poros_py.lowering.rewrites import (
    AFTER_PRECISION,
    BARRIERS,
    BEFORE_PRECISION,
    Rewrite,
    apply_rewrites,
)
from poros_py.lowering.rewrites.matching import Rewriter
from poros_py.lowering.scheduling import program_of
from poros_py.lowering.selections import convert_returned_selections
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.program import Program


class _Context:
    """What the passes read, and the rewrites that they have made."""

    def __init__(
        self, ranges: Ranges, options: Options, overrides: Overrides, kept: Mapping[int, str]
    ) -> None:
        self.ranges, self.options, self.overrides = ranges, options, overrides
        self.legalizer = Legalizer(ranges, kept, options.torch_ops)
        self.rewrites: list[str] = []

    def rewrite(self, graph: Graph, rewrites: tuple[Rewrite, ...]) -> None:
        rewriter = Rewriter(self.legalizer, self.options.exact_float32)
        self.rewrites += apply_rewrites(graph, rewrites, rewriter, self.overrides.skipped_rewrites)

    def add_barriers(self, graph: Graph) -> None:
        """Keeps apart what TensorRT would fuse wrongly.

        No option takes a barrier out, not even `torch_ops` that names the ops it is made of.
        """
        legalizer = Legalizer(self.ranges, {}, frozenset())
        is_exact = self.options.exact_float32 and not self.overrides.in_tf32
        apply_rewrites(graph, BARRIERS, Rewriter(legalizer, is_exact))


PASSES: tuple[Callable[[Graph, _Context], None], ...] = (
    lambda graph, c: c.rewrite(graph, BEFORE_PRECISION),
    lambda graph, c: fold_affine(graph, c.options.precision),
    lambda graph, c: apply_precision(graph, c.options.precision, c.ranges, c.overrides.in_float32),
    lambda graph, c: c.rewrite(graph, AFTER_PRECISION),
    lambda graph, c: c.add_barriers(graph),
    lambda graph, c: mark_arithmetic(graph, c.options, c.overrides),
)
"""They run on each block of a legalized graph, which is then partitioned into a program."""


def lower(variant: Variant, options: Options, overrides: Overrides) -> Program:
    """The variant as a program.

    Raises `Failure` if a converter fails on the real network, though it passed its trial.
    """
    graph, rewrites = lowered_graph(variant, options, overrides)
    return program_of(graph, variant.ranges, resolved(options, overrides), overrides, rewrites)


def lowered_graph(
    variant: Variant, options: Options, overrides: Overrides
) -> tuple[Graph, list[str]]:
    """A copy of the variant's graph after the passes, and the rewrites that they made."""
    options = resolved(options, overrides)
    graph, kept = copy_graph(variant.graph), dict(overrides.in_torch)
    blocks = list(_blocks(graph))
    for block in blocks:
        pad_for_cat(block, variant.ranges, kept)
        put_by_masks(block, variant.ranges, kept)
        count_without_picking(block, kept)
        keep_numbers_in_tensors(block, kept)
        bound_data_sizes(block, variant.ranges, kept, options.checks)
    contexts = dict.fromkeys(blocks, _Context(variant.ranges, options, overrides, kept))
    contexts[graph].legalizer.run(graph)
    convert_returned_selections(graph, contexts[graph].legalizer)
    for node in all_nodes(graph):
        if (ranges := ranges_of(node)) and (bounded := block_of(node)):
            contexts[bounded] = _Context(ranges, options, overrides, kept)
            contexts[bounded].legalizer.run(bounded)
    for block, context in contexts.items():
        for each in PASSES:
            each(block, context)
    return graph, list(dict.fromkeys(x for each in contexts.values() for x in each.rewrites))


def _blocks(graph: Graph) -> Iterator[Graph]:
    """The blocks of its branches and loops, and then the graph itself."""
    for node in graph.nodes:
        if (block := block_of(node)) and all(user.target in CONTROL_FLOW for user in node.users):
            yield from _blocks(block)
    yield graph
