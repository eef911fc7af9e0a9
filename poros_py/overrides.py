"""Changes to how one graph variant is lowered. Failed builds, verification and tuning make them."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy


class Profiles(NamedTuple):
    """The sizes within a variant's ranges that get kernels of their own."""

    pinned: tuple[Mapping[sympy.Symbol, int], ...] = ()
    """Each has an optimization profile whose min, opt and max are equal."""
    ladder: bool = False
    """Whether more batch sizes are pinned, in engines proved to treat rows independently."""
    warm: tuple[Mapping[sympy.Symbol, int], ...] = ()
    """Each gets specialized kernels and a CUDA graph when the model is loaded."""
    note: str = ""
    """Why there are none, though some were asked for."""

    def __bool__(self) -> bool:
        return bool(self.pinned or self.ladder or self.warm)


@dataclass(frozen=True)
class Overrides:
    """Each mapping gives a reason by a captured node's key."""

    in_torch: Mapping[int, str] = field(default_factory=dict)
    in_float32: Mapping[int, str] = field(default_factory=dict)
    skipped_rewrites: frozenset[str] = frozenset()
    cuts: Mapping[int, str] = field(default_factory=dict)
    """The nodes that start a new engine."""
    in_tf32: frozenset[int] = frozenset()
    """Those of `in_float32` whose matmuls and convolutions may use TF32."""
    accumulation: str = ""
    """Why fp16 matmuls accumulate in float32, if they do though the options do not ask for it."""
    precision: str | None = None
    """The one that stands for "auto", once it is chosen."""
    precision_reason: str = ""
    profiles: Profiles = field(default_factory=Profiles)

    def with_torch(self, keys: Iterable[int], reason: str) -> "Overrides":
        return dataclasses.replace(self, in_torch={**dict.fromkeys(keys, reason), **self.in_torch})

    def with_float32(self, reasons: Mapping[int, str]) -> "Overrides":
        """Keeps the ops in true float32. One that is there already keeps its reason."""
        exact = {key: why for key, why in self.in_float32.items() if key not in self.in_tf32}
        in_float32 = {**self.in_float32, **reasons, **exact}
        return dataclasses.replace(self, in_float32=in_float32, in_tf32=self.in_tf32 - {*reasons})

    def with_tf32(self, reasons: Mapping[int, str]) -> "Overrides":
        """Raises the ops to TF32, unless they are higher."""
        in_tf32 = self.in_tf32 | (reasons.keys() - self.in_float32.keys())
        return dataclasses.replace(self, in_float32={**reasons, **self.in_float32}, in_tf32=in_tf32)

    def with_precision(self, precision: str) -> "Overrides":
        """One precision throughout, in place of "auto" and of the ops that were raised."""
        return dataclasses.replace(
            self, precision=precision, in_float32={}, in_tf32=frozenset(), accumulation=""
        )

    def with_cuts(self, keys: Iterable[int], reason: str) -> "Overrides":
        return dataclasses.replace(self, cuts={**dict.fromkeys(keys, reason), **self.cuts})
