"""Changes to how one graph variant is lowered. Failed builds, verification and tuning make them."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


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

    def with_torch(self, keys: Iterable[int], reason: str) -> "Overrides":
        return dataclasses.replace(self, in_torch={**dict.fromkeys(keys, reason), **self.in_torch})

    def with_float32(self, reasons: Mapping[int, str]) -> "Overrides":
        return dataclasses.replace(self, in_float32={**reasons, **self.in_float32})

    def with_cuts(self, keys: Iterable[int], reason: str) -> "Overrides":
        return dataclasses.replace(self, cuts={**dict.fromkeys(keys, reason), **self.cuts})
