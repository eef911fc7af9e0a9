"""The ops that raise for a call's values. Saved files rely on their schemas and names."""

from collections.abc import Sequence

import torch

from poros_py.errors import PorosError

VALUE, LOW, HIGH = "{value}", "{low}", "{high}"


class BadValue(PorosError, IndexError, RuntimeError):
    """A value that PyTorch refuses. It is also each of the errors that PyTorch raises for one."""


class BrokenAssumption(PorosError, RuntimeError):
    """A call's values give a size that the trace took to be another."""


def assume(holds: bool, message: str) -> None:
    if not holds:
        raise BrokenAssumption(message)


def _check(
    values: torch.Tensor,
    lows: Sequence[int],
    highs: Sequence[int],
    faults: Sequence[str],
    places: Sequence[str],
) -> None:
    """Raises for the first value that is not between its low and its high. Waits for the GPU."""
    for value, low, high, fault, place in zip(
        values.tolist(), lows, highs, faults, places, strict=True
    ):
        if not low <= value <= high:
            for field, number in ((VALUE, value), (LOW, low), (HIGH, high)):
                fault = fault.replace(field, str(number))
            raise BadValue(f"{fault}, in {place}")


_LIBRARY = torch.library.Library("poros", "FRAGMENT")
_LIBRARY.define("check(Tensor values, int[] lows, int[] highs, str[] faults, str[] places) -> ()")
_LIBRARY.impl("check", _check, "CompositeExplicitAutograd")

CHECK = torch.ops.poros.check.default
