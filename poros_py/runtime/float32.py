"""Runs PyTorch's matmuls and convolutions in true float32, leaving its process-wide flags alone."""

from typing import Any

import torch
from torch.backends import cuda, cudnn

from poros_py.graph.torch_private import pytree, schema_of

_RECURRENT = ("lstm", "gru", "rnn_")


def without_tf32(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an ATen op on GPU tensors."""
    name = op.__name__
    backends: list[Any] = [cuda.matmul]
    backends += [cudnn.conv] if "conv" in name else [cudnn.rnn] * name.startswith(_RECURRENT)  # type: ignore[attr-defined]
    allowed = [each.fp32_precision == "tf32" for each in backends]
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if not any(allowed) or all(x.dtype != torch.float32 for x in tensors):
        return op(*args, **kwargs)
    if "conv" in name and not allowed[0]:
        arguments = schema_of(op).arguments
        given = {each.name: each.default_value for each in arguments}
        given |= dict(zip(given, args, strict=False)) | kwargs
        if not isinstance(given["padding"], str) and tensors[0].ndim == tensors[1].ndim:
            return _convolution(given, given.get("transposed", "transpose" in name))
    # No other op takes the flag as an argument, but float64 has no TF32.
    args, kwargs = _recast((args, kwargs), torch.float32, torch.float64)
    return _recast(op(*args, **kwargs), torch.float64, torch.float32)


def _convolution(given: dict[str, Any], transposed: bool) -> Any:
    return torch.ops.aten._convolution.default(
        *(given[name] for name in ("input", "weight", "bias", "stride", "padding", "dilation")),
        transposed,
        given.get("output_padding", [0]),
        given["groups"],
        cudnn.benchmark,
        cudnn.deterministic,
        cudnn.enabled,
        allow_tf32=False,
    )


def _recast(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(new) if x.dtype == old else x, values)
