"""Matmuls. TensorRT-RTX rounds their float32 operands to TF32, whatever its flags say."""

import torch
from torch import Tensor

from poros_py.network.records import Layer
from poros_py.simulator.layers.common import Fault, evaluates, tf32


@evaluates("MATRIX_MULTIPLY", in_float32=True)
def matrix_multiply(layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    left, right = layer["op0"], layer["op1"]
    product = _matrices(a, left, vector_axis=-2) @ _matrices(b, right, vector_axis=-1)
    return product.squeeze([axis for axis, op in ((-2, left), (-1, right)) if op == "VECTOR"])


def _matrices(x: Tensor, op: str, vector_axis: int) -> Tensor:
    if op == "VECTOR":
        return tf32(x).unsqueeze(vector_axis)
    return tf32(x).mT if op == "TRANSPOSE" else tf32(x)


@evaluates("EINSUM", in_float32=True)
def einsum(layer: Layer, *operands: Tensor) -> Tensor:
    # One operand is only transposed or summed, which needs no tensor core.
    return torch.einsum(layer["equation"], *(map(tf32, operands) if operands[1:] else operands))


@evaluates("ATTENTION_INPUT", in_float32=True)
def attention(
    layer: Layer,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *extras: Tensor | None,
) -> Tensor:
    """The scores are not scaled: TensorRT expects a scaled query."""
    if query.ndim != 4 or key.ndim != 4 or any(extra is not None for extra in extras):
        raise Fault("the simulator has no packed, ragged or quantized attention; run it on a GPU")
    sharing = query.shape[1] // key.shape[1]
    key, value = (tf32(x).repeat_interleave(sharing, 1) for x in (key, value))
    scores = tf32(query) @ key.mT
    alignment = layer.parameters.get("causal_kind", "UPPER_LEFT" if layer["causal"] else "NONE")
    if alignment != "NONE":
        rows, columns = scores.shape[-2:]
        diagonal = columns - rows if alignment == "LOWER_RIGHT" else 0
        mask = torch.ones(rows, columns, dtype=torch.bool).tril(diagonal)
    if mask is not None:
        mask = mask.expand_as(scores)
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return tf32(scores.softmax(-1) if layer["norm_op"] == "SOFTMAX" else scores) @ value
