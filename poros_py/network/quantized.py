"""8-bit weights, which stay that size in the plan and are widened by the engine as it runs."""

import torch

from poros_py.graph.types import HALF_DTYPES
from poros_py.network.definition import Definition, trt_dtype
from poros_py.network.tensor import Tensor

MIN_ELEMENTS = 1024
"""A smaller weight is widened at compile time."""


def is_quantized_weight(value: torch.Tensor) -> bool:
    """Whether it is a large tensor of 8-bit integers, and no mask."""
    if value.dtype not in (torch.int8, torch.uint8) or value.numel() < MIN_ELEMENTS:
        return False
    low, high = value.aminmax()
    return int(low) < 0 or int(high) > 1


def dequantized(net: Definition, weight: torch.Tensor, dtype: torch.dtype) -> Tensor:
    """The weight's integers in a wider dtype.

    TensorRT takes an 8-bit constant only as int8, and only before a dequantize layer. The scale
    is 1, so that the model's own arithmetic follows with its own rounding.
    """
    is_unsigned = weight.dtype == torch.uint8
    stored = net.constant((weight ^ 128).view(torch.int8) if is_unsigned else weight)
    floats = dtype if dtype in HALF_DTYPES else torch.float32
    one = net.constant(1.0, floats)
    wide = net.add("dequantize", stored, one, trt_dtype(floats), shape=stored.shape, dtype=floats)
    wide = wide.materialized()  # Else TensorRT may store the weight once for each reader.
    return (wide + 128 if is_unsigned else wide).to(dtype)
