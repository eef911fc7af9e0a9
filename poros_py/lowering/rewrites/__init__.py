"""Rewrites that give TensorRT a graph which it runs faster, in float16 and bfloat16.

Each matches a pattern, and says in PyTorch calls what is to stand for it.
"""

from collections.abc import Callable, Container

from torch.fx import Graph, Node

from poros_py.graph.types import remove_dead_nodes
from poros_py.lowering.rewrites.barriers import (
    pointwise_convolutions,
    second_tensor_in_epilogue,
)
from poros_py.lowering.rewrites.channels import padded_channels
from poros_py.lowering.rewrites.gelu import gelu_in_product, written_out_gelu
from poros_py.lowering.rewrites.heads import merged_heads, packed_heads
from poros_py.lowering.rewrites.masks import causal_mask, narrow_mask
from poros_py.lowering.rewrites.matching import Rewriter, is_ours
from poros_py.lowering.rewrites.pooling import mean_as_product
from poros_py.lowering.rewrites.rows import unused_rows
from poros_py.lowering.rewrites.shuffles import shuffled_weights
from poros_py.lowering.rewrites.small_maps import one_position
from poros_py.lowering.rewrites.split_k import split_k
from poros_py.lowering.rewrites.stems import patches_as_product, taps_as_channels
from poros_py.lowering.rewrites.taps import product_per_row, product_per_tap

Rewrite = Callable[[Rewriter, Node], bool]
BEFORE_PRECISION: tuple[Rewrite, ...] = (written_out_gelu,)
AFTER_PRECISION: tuple[Rewrite, ...] = (
    unused_rows,
    causal_mask,
    narrow_mask,
    merged_heads,
    packed_heads,
    gelu_in_product,
    split_k,
    patches_as_product,
    taps_as_channels,
    padded_channels,
    one_position,
    shuffled_weights,
    product_per_tap,
    product_per_row,
    mean_as_product,
)
BARRIERS: tuple[Rewrite, ...] = (pointwise_convolutions, second_tensor_in_epilogue)


def apply_rewrites(
    graph: Graph, rewrites: tuple[Rewrite, ...], rewriter: Rewriter, skipped: Container[str] = ()
) -> list[str]:
    """The names of those that changed the graph."""
    applied = []
    for rewrite in (each for each in rewrites if each.__name__ not in skipped):
        changes = [
            rewrite(rewriter, node) for node in list(graph.nodes) if node.users and is_ours(node)
        ]
        if any(changes):
            applied.append(rewrite.__name__)
            remove_dead_nodes(graph)
    return applied
