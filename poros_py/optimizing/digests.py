"""Checksums of tensors, each computed once for as long as nothing writes to the tensor."""

import hashlib

import torch
from torch.utils.weak import WeakIdKeyDictionary

from poros_py.graph.types import TensorType
from poros_py.optimizing.torch_private import without_overrides
from poros_py.optimizing.writes import stamp_of

_KNOWN = WeakIdKeyDictionary()


def digest(tensor: torch.Tensor) -> str:
    """Its type and a hash of its values, whatever its device and strides."""
    if tensor.is_meta:
        return "on the meta device"
    stamp, known = _KNOWN.get(tensor, (None, ""))
    if stamp != stamp_of(tensor):
        values = tensor.detach()
        stamp = stamp_of(tensor)  # A parked weight is back by now.
        values = values.to("cpu", copy=True)  # To lend its memory to NumPy would count as a write.
        values = values.dequantize() if values.is_quantized else values.to_dense()
        flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
        data = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
        known = (
            f"{TensorType(tensor.dtype, tuple(tensor.shape))} {hashlib.sha256(data).hexdigest()}"
        )
        _KNOWN[tensor] = stamp, known
    return str(known)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Sets `tensor.data` to what stands for the same values, so that its digest holds."""
    known = digest(tensor)
    with without_overrides():
        tensor.data = data
    _KNOWN[tensor] = stamp_of(tensor), known
