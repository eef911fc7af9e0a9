"""What a frontend makes of a model: Python that calls PyTorch, ready to be captured."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class DeclaredInput:
    """What a model's file says of one input. `None` stands for what it leaves open."""

    name: str
    dtype: torch.dtype | None = None
    shape: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class Source:
    name: str
    framework: str
    traceable: torch.nn.Module
    """Makes the model's PyTorch calls, on real tensors or under `torch.export`."""
    reference: Callable[..., Any]
    """The oracle: the model as its own framework runs it, where that is to be had."""
    inputs: tuple[DeclaredInput, ...] | None = None
    examples: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    """Arguments and keyword arguments that the model was saved with."""
    weights: Mapping[str, Any] = field(default_factory=dict)
    """The traceable's tensors, by the names that the user knows them by."""
