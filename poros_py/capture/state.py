"""Keeps the user's model as it was, although tracing and verifying run its code."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch

from poros_py.capture.reachable import Reachable
from poros_py.capture.variables import Holder, Variable

_MAX_ELEMENTS_COPIED = 2**16
"""A larger tensor is copied only if a trace shows that the model writes to it."""


class Snapshot:
    """The values that some variables have now."""

    def __init__(self, holders: Sequence[Holder]) -> None:
        self.values = {holder: holder.read() for holder in holders}

    def changes(self) -> list[Variable]:
        changed = ((holder, holder.changes(before)) for holder, before in self.values.items())
        return [Variable(holder, key) for holder, keys in changed for key in keys]

    def restore(self) -> None:
        for holder, before in self.values.items():
            holder.restore(before)


@contextlib.contextmanager
def preserved(model: torch.nn.Module, written: Iterable[torch.Tensor] = ()) -> Iterator[None]:
    """Puts back every variable that the model can get to, and the values of `written` tensors.

    Small tensors other than parameters are put back too, whether or not they are in `written`.
    """
    reachable = Reachable(model)
    snapshot = Snapshot(reachable.holders)
    dense = [each for each in reachable.tensors if _is_dense(each)]
    small = [x for x in dense if type(x) is torch.Tensor and x.numel() <= _MAX_ELEMENTS_COPIED]
    aliases = [(tensor, tensor.detach()) for tensor in dense]
    values = [(tensor.detach(), tensor.detach().clone()) for tensor in (*small, *written)]
    try:
        yield
    finally:
        snapshot.restore()
        for tensor, alias in aliases:
            if _memory_of(tensor) != _memory_of(alias):  # After `tensor.data = other`.
                tensor.data = alias
        for tensor, value in values:
            put_back(tensor, value)


def put_back(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives the tensor its earlier value, unseen by autograd's check for writes."""
    if not _bytes_of(tensor).equal(_bytes_of(value)) and not _repeats_elements(tensor):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(value)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return flat.view(-1).view(torch.uint8)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return (
        is_plain and tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    )


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _repeats_elements(tensor: torch.Tensor) -> bool:
    """Whether it is an expansion, which cannot be written to."""
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
