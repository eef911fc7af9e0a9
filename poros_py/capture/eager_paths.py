"""Makes a trace give what an eager call gives, where the code asks whether it is being traced."""

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

import torch

from poros_py.capture import packed
from poros_py.capture.reachable import Reachable
from poros_py.capture.replacing import Replacements, replacing
from poros_py.capture.torch_private import CAUSAL_MASK_DETECTOR, MODULE_CONVERTER
from poros_py.graph import origin
from poros_py.graph.nms_op import BATCHED_NMS
from poros_py.graph.torch_private import for_real

_QUESTIONS = ("is_compiling", "is_exporting")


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


def _apply(apply: Callable[..., Any], module: Any, convert: Any, *args: Any, **kwargs: Any) -> Any:
    """`module.to(...)` and its like, which do nothing if the weights are that way already."""
    kinds = {(each.dtype, each.device) for each in (*module.parameters(), *module.buffers())}
    with for_real():
        probes = [torch.empty(0, dtype=dtype, device=device) for dtype, device in kinds]
        is_idle = all(convert(probe) is probe for probe in probes)
    return module if is_idle else apply(module, convert, *args, **kwargs)


modules_as_in_eager = Replacements(
    replacing(torch.nn.TransformerEncoder, "forward", _encode),
    replacing(*CAUSAL_MASK_DETECTOR, _is_causal),
    replacing(*MODULE_CONVERTER, _apply),
    *packed.REPLACEMENTS,
).held


def torchvision_as_in_eager(reachable: Reachable) -> AbstractContextManager[None]:
    return _torchvision().held(reachable) if "torchvision.ops" in sys.modules else nullcontext()


@functools.cache
def _torchvision() -> Replacements:
    def batched_nms(_: Any, *args: Any, **kwargs: Any) -> Any:
        return BATCHED_NMS(*args, **kwargs)

    owners = (sys.modules[name] for name in ("torchvision.ops", "torchvision.ops.boxes"))
    return Replacements(*(replacing(owner, "batched_nms", batched_nms) for owner in owners))


def _answer(original: Callable[[], bool]) -> bool:
    caller: Any = sys._getframe(2)
    while caller.f_code.co_name in _QUESTIONS:  # PyTorch has older names for them.
        caller = caller.f_back
    return not origin.is_own_file(caller.f_code.co_filename) and original()


answering_as_in_eager = Replacements(
    *(replacing(torch.compiler, name, _answer) for name in _QUESTIONS)
).held
"""Tells the user's own code that it is not being compiled. Installed packages get the truth."""


def function_that_asks(reachable: Iterable[CodeType]) -> str | None:
    """Where the user's own code asks whether it is being compiled, if it does."""
    for code in reachable:
        if not set(_QUESTIONS).isdisjoint(code.co_names) and origin.is_own_file(code.co_filename):
            return origin.source_line(code.co_filename, code.co_firstlineno)
    return None
