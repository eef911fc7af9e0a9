"""Makes a trace give what an eager call gives, where the code asks whether it is being traced."""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any

import torch

from poros_py.capture.reachable import Reachable
from poros_py.graph import origin
from poros_py.graph.switches import Setting, Switch
from poros_py.graph.torch_private import CAUSAL_MASK_DETECTOR, is_recording

_QUESTIONS = ("is_compiling", "is_exporting")


def _replacing(owner: Any, name: str, replacement: Callable[..., Any]) -> Setting:
    """A setting under which traces call `replacement`, with the original function first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if is_recording():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    return Setting(lambda: getattr(owner, name), functools.partial(setattr, owner, name), either)


def _encode(
    forward: Callable[..., torch.Tensor],
    encoder: Any,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    """`TransformerEncoder.forward` with the results of its fast path: zeros where it is padded."""
    if src_key_padding_mask is None or mask is not None or not _has_fast_path(encoder, src):
        return forward(encoder, src, mask, src_key_padding_mask, is_causal)
    padded = src_key_padding_mask != 0
    dropped = torch.ones_like(padded).cumsum(1) > (~padded).sum(1, keepdim=True)
    if getattr(encoder, "mask_check", True):  # Padding that is not all at the end turns it off.
        dropped = dropped & (dropped == padded).all()
        ignored = src_key_padding_mask
    else:
        ignored = torch.zeros_like(src_key_padding_mask)
    ignored = ignored.masked_fill(dropped, -math.inf if ignored.is_floating_point() else True)
    layers = copy.copy(encoder)
    vars(layers)["norm"] = None
    # What is dropped may hold anything, NaN too.
    output = forward(layers, src.masked_fill(dropped[..., None], 0), None, ignored, is_causal)
    output = output.masked_fill(dropped[..., None], 0)
    return output if encoder.norm is None else encoder.norm(output)


def _has_fast_path(encoder: Any, src: torch.Tensor) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not encoder.layers[0].training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
        and not torch.is_grad_enabled()
    )


def _is_causal(_: Any, mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """Whether a mask was said to be causal. PyTorch would read its values, to choose a kernel."""
    return is_causal is True


transformers_as_in_eager = Switch(
    _replacing(torch.nn.TransformerEncoder, "forward", _encode),
    _replacing(*CAUSAL_MASK_DETECTOR, _is_causal),
).held


def _answer(original: Callable[[], bool]) -> bool:
    caller: Any = sys._getframe(2)
    while caller.f_code.co_name in _QUESTIONS:  # PyTorch has older names for them.
        caller = caller.f_back
    return not origin.is_own_file(caller.f_code.co_filename) and original()


_ANSWERS = {name: _replacing(torch.compiler, name, _answer) for name in _QUESTIONS}
_not_compiling = Switch(*_ANSWERS.values()).held


@contextlib.contextmanager
def answering_as_in_eager(reachable: Reachable) -> Iterator[None]:
    """Tells the user's own code that it is not being compiled. Installed packages get the truth.

    Variables that hold the functions themselves are left for the caller to restore.
    """
    for answer in _ANSWERS.values():
        for variable in reachable.holders_of_methods(answer.value.__wrapped__):
            variable.set(answer.value)
    with _not_compiling():
        yield


def function_that_asks(reachable: Iterable[CodeType]) -> str | None:
    """Where the user's own code asks whether it is being compiled, if it does."""
    for code in reachable:
        if not set(_QUESTIONS).isdisjoint(code.co_names) and origin.is_own_file(code.co_filename):
            return origin.source_line(code.co_filename, code.co_firstlineno)
    return None
