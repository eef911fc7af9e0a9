"""Catches an engine that reads scratch memory before it writes it, as READS_UNWRITTEN_MEMORY does.

That happens at a few shapes of a range, which verification is unlikely to try. No reference is
needed to see it: the result must not depend on what the memory held.
"""

from collections.abc import Sequence

import torch

from poros_py.errors import PorosError
from poros_py.runtime.context import Context

_NAN_BYTE = 0xFF
"""Repeated, it is NaN in every floating dtype."""


def checked_run(
    context: Context, inputs: Sequence[torch.Tensor], device: torch.device, stream: int
) -> list[torch.Tensor]:
    """The context's results on scratch memory that is full of NaN. Waits for the GPU."""

    def run(fill: int) -> list[torch.Tensor]:
        return context.run(inputs, device, stream, fill)

    outputs = run(_NAN_BYTE)
    is_clean = all(x.is_floating_point() for x in outputs) and not _any(_marks(outputs))
    # A scatter with repeated indices may differ by chance, but hardly twice in the same way.
    if is_clean or _agree(outputs, on_zeros := run(0)):
        return outputs
    if not (_agree(outputs, run(_NAN_BYTE)) and _agree(on_zeros, run(0))):
        return on_zeros
    raise PorosError(
        f"TensorRT reads memory that it has not written at shapes "
        f"{[list(x.shape) for x in inputs]}, so its result would be wrong; give the call's shapes "
        "kernels of their own with shapes=, or divide the engine with torch_ops"
    )


def _marks(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What two runs must agree on. Floats may be summed in another order."""
    return [x.isnan() if x.is_floating_point() else x for x in outputs]


def _agree(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    return not _any(list(map(torch.ne, _marks(first), _marks(second))))


def _any(masks: Sequence[torch.Tensor]) -> bool:
    return bool(torch.stack([each.any() for each in masks]).any())
