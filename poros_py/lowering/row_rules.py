"""For each op, where an axis of an operand goes, if the op treats its elements one by one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.fx import Node

from poros_py.graph.types import type_of


class Use(NamedTuple):
    """One axis of one operand of a call."""

    arguments: Mapping[str, Any]
    name: str
    """Of the argument that holds the operand."""
    axis: int
    rank: int
    result_rank: int
    result_index: int

    @property
    def is_first(self) -> bool:
        return self.name == next(iter(self.arguments))

    def dims(self, *names: str) -> list[int]:
        """The axes that the op's `dim` or `dims` names. With none, it works on them all."""
        given = next(
            (self.arguments[x] for x in names or ("dim", "dims") if x in self.arguments), None
        )
        listed = [given] if isinstance(given, int) else given or range(self.rank)
        return [each % self.rank for each in listed]


Rule = Callable[[Use], int | None]
"""Gives the result's axis, or None if elements along the operand's axis may be mixed."""
RULES: dict[str, Rule] = {}


def _for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _rank(operand: Node) -> int:
    return len(type_of(operand).shape)


@_for(
    "_to_copy to type_as alias detach contiguous copy lift_fresh_copy dropout feature_dropout "
    "hardswish log_sigmoid where masked_fill rsub floor_divide true_divide isclose __and__ __or__ "
    "expand broadcast_to repeat tile"
)
def broadcast(use: Use) -> int | None:
    return use.axis + use.result_rank - use.rank


@_for(
    "softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod slice narrow split "
    "split_with_sizes chunk cat concat concatenate flip roll sort topk glu slice_scatter "
    "repeat_interleave"
)
def _along(use: Use) -> int | None:
    return None if use.axis in use.dims() or use.rank != use.result_rank else use.axis


@_for("gather scatter scatter_add scatter_reduce")
def _by_index(use: Use) -> int | None:
    """These take an index that is shorter than the other operands, and do not broadcast it."""
    shapes = [type_of(each).shape for each in use.arguments.values() if isinstance(each, Node)]
    return _along(use) if len({shape[use.axis : use.axis + 1] for shape in shapes}) == 1 else None


@_for(
    "sum nansum mean prod any all amax amin max min argmax argmin var std var_mean std_mean norm "
    "linalg_vector_norm logsumexp select unbind"
)
def _reducing(use: Use) -> int | None:
    if use.axis in (dims := use.dims()):
        return None
    is_kept = use.rank == use.result_rank
    return use.axis if is_kept else use.axis - sum(dim < use.axis for dim in dims)


@_for("stack")
def _stack(use: Use) -> int | None:
    return use.axis + int(use.arguments["dim"] % use.result_rank <= use.axis)


@_for("permute")
def _permute(use: Use) -> int | None:
    return use.dims().index(use.axis)


@_for("transpose t mT")
def _transpose(use: Use) -> int | None:
    first, second = (
        int(use.arguments.get(x, n)) % use.rank for x, n in (("dim0", -2), ("dim1", -1))
    )
    return {first: second, second: first}.get(use.axis, use.axis)


@_for("unfold")
def _unfold(use: Use) -> int | None:
    return None if use.axis in use.dims("dimension") else use.axis


def _on_last(names: str, count: Callable[[Mapping[str, Any]], int]) -> None:
    """Registers ops that mix the last axes of their first operand, and no others."""

    @_for(names)
    def rule(use: Use) -> int | None:
        return use.axis if use.is_first and use.axis < use.rank - count(use.arguments) else None


def _padded_axes(amounts: Sequence[Any]) -> int:
    return max((index // 2 + 1 for index, amount in enumerate(amounts) if amount != 0), default=0)


_WINDOWS = (
    "max_pool{0}d max_pool{0}d_with_indices avg_pool{0}d adaptive_avg_pool{0}d "
    "_adaptive_avg_pool{0}d adaptive_max_pool{0}d reflection_pad{0}d replication_pad{0}d "
    "upsample_nearest{0}d _upsample_nearest_exact{0}d "
)
_on_last("one_hot", lambda _: 0)
_on_last(_WINDOWS.format(1) + "upsample_linear1d linear", lambda _: 1)
_on_last(_WINDOWS.format(2) + "upsample_bilinear2d upsample_bicubic2d tril triu", lambda _: 2)
_on_last("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", lambda _: 2)
_on_last(_WINDOWS.format(3) + "upsample_trilinear3d pixel_shuffle pixel_unshuffle", lambda _: 3)
_on_last("layer_norm native_layer_norm rms_norm", lambda given: len(given["normalized_shape"]))
_on_last("pad constant_pad_nd", lambda given: _padded_axes(given["pad"]))
_on_last(
    "conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d "
    "conv_transpose3d",
    lambda given: _rank(given["weight"]) - 1,
)


@_for(
    "group_norm instance_norm channel_shuffle prelu _native_batch_norm_legit_no_training "
    "batch_norm native_batch_norm grid_sampler grid_sampler_2d grid_sampler_3d"
)
def _by_sample(use: Use) -> int | None:
    takes_samples = use.is_first or use.name == "grid"
    return 0 if takes_samples and not use.axis and not use.arguments.get("training") else None


@_for("embedding")
def _embedding(use: Use) -> int | None:
    return use.axis if use.name == "indices" else None


@_for("index_select")
def _index_select(use: Use) -> int | None:
    if use.is_first:
        return _along(use)
    return int(use.arguments["dim"] % use.result_rank)


@_for("matmul mm bmm addmm baddbmm")
def _matmul(use: Use) -> int | None:
    names = [name for name, value in use.arguments.items() if isinstance(value, Node)]
    first, second = names[-2:]
    if min(_rank(use.arguments[name]) for name in (first, second)) < 2:
        return None
    summed = {first: use.rank - 1, second: use.rank - 2}.get(use.name)
    return None if use.axis == summed else broadcast(use)


@_for("scaled_dot_product_attention")
def _attention(use: Use) -> int | None:
    mixed = 3 if use.arguments.get("enable_gqa") else 2
    return broadcast(use) if use.axis < use.rank - mixed else None


@_for("lstm gru rnn_tanh rnn_relu")
def _recurrent(use: Use) -> int | None:
    if "batch_first" not in use.arguments:  # A packed sequence.
        return None
    of_sequences = 0 if use.arguments["batch_first"] else 1
    if use.axis != {"input": of_sequences, "hx": 1}.get(use.name):
        return None
    return 1 if use.result_index else of_sequences


def einsum_axis(equation: str, position: int, axis: int) -> int | None:
    """The result's axis for an axis of the operand at this position."""
    operands, _, result = equation.replace(" ", "").partition("->")
    letters = operands.split(",")[position]
    if "." in equation or letters.count(letters[axis]) > 1 or letters[axis] not in result:
        return None
    return result.index(letters[axis])
