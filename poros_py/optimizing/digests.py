"""Checksums of tensors, each computed once for as long as nothing writes to the tensor."""

import hashlib

import torch
from torch.utils.weak import WeakIdKeyDictionary

from poros_py.graph.torch_private import write_count
from poros_py.graph.types import TensorType
from poros_py.optimizing.torch_private import without_overrides

_KNOWN = WeakIdKeyDictionary()


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _stamp(tensor: torch.Tensor) -> tuple[object, ...]:
    with without_overrides():
        memory = (tensor.data_ptr(), tensor.stride()) if is_dense(tensor) else None
        return write_count(tensor), memory, tensor.shape, tensor.dtype


def digest(tensor: torch.Tensor) -> str:
    """Its type and a hash of its values, whatever its device and strides."""
    stamp, known = _KNOWN.get(tensor, (None, ""))
    if stamp != _stamp(tensor):
        values = tensor.detach().cpu()
        values = values.dequantize() if values.is_quantized else values.to_dense()
        flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
        known = (
            f"{TensorType(tensor.dtype, tuple(tensor.shape))} {hashlib.sha256(data).hexdigest()}"
        )
        _KNOWN[tensor] = _stamp(tensor), known
    return str(known)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Sets `tensor.data` to what stands for the same values, so that its digest holds."""
    known = digest(tensor)
    with without_overrides():
        tensor.data = data
    _KNOWN[tensor] = _stamp(tensor), known
