"""A model together with the inputs that it is to be compiled for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends.load import defaults_of, load_source, parameter_names
from poros_py.frontends.source import DeclaredInput, Source
from poros_py.graph.inputs import Input, example_of
from poros_py.graph.objects import closed, opened
from poros_py.graph.signature import Signature
from poros_py.graph.torch_private import pytree


@dataclass(frozen=True)
class CompileInputs:
    source: Source
    signature: Signature
    given: list[torch.Tensor | Input]
    """What the user gave for each of the signature's inputs."""
    device: torch.device
    """Where the source model runs."""
    is_held_on_host: bool = False
    """The user has no say in where a file's weights are, so the examples go to them."""
    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    """The arguments and keyword arguments as the user gave them, with their objects opened."""

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[Any, Any]:
        """The user's own call, with these in place of its tensors, for the oracle.

        It does without the signature, so that a mistake there shows as a mismatch.
        """
        if self.call is None:
            return self.signature.arguments(tensors)
        remaining = iter(self.signature.with_numbers(tensors))
        args, kwargs = closed(
            pytree.tree_map_only((torch.Tensor, Input), lambda _: next(remaining), self.call)
        )
        return args, kwargs

    @property
    def nearest_gpu(self) -> torch.device:
        """The source's GPU, or else the examples'; the CPU if neither is on one."""
        devices = [each.device for each in map(example_of, self.given) if each is not None]
        return next((each for each in (self.device, *devices) if each.type == "cuda"), self.device)

    @property
    def input_devices(self) -> list[torch.device]:
        """The device of each input.

        An example stays on the CPU if it was given there beside others on a GPU.
        """
        examples = list(map(example_of, self.given))
        is_placed = not self.is_held_on_host and any(
            each is not None and each.is_cuda for each in examples
        )
        return [each.device if is_placed and each is not None else self.device for each in examples]

    @staticmethod
    def of(model: Any, inputs: Any, kwargs: Mapping[str, Any] | None) -> "CompileInputs":
        if isinstance(inputs, torch.Tensor | Input):
            inputs = (inputs,)
        if not isinstance(inputs, tuple | list | None):
            raise PorosError(
                f"inputs is a {type(inputs).__name__}; give a tuple of example arguments, "
                "and any keyword arguments as kwargs="
            )
        source = load_source(model, (inputs, kwargs))
        if inputs is None and not kwargs:
            inputs, kwargs = source.examples or (tuple(map(_fixed, source.inputs or ())), {})
        args, kwargs = closed((tuple(inputs or ()), dict(kwargs or {})))
        signature = Signature(parameter_names(source), args, kwargs, defaults_of(source))
        given = signature.flatten(args, kwargs)
        gpus = [each.device for each in map(example_of, given) if each is not None and each.is_cuda]
        device = _device_of(source.traceable) or (gpus[0] if gpus else torch.device("cpu"))
        is_loaded = isinstance(model, str | os.PathLike) or source.framework == "Paddle"
        is_held_on_host = is_loaded and device.type == "cpu"
        call = opened((args, kwargs))
        return CompileInputs(source, signature, given, device, is_held_on_host, call)


def _fixed(declared: DeclaredInput) -> Input:
    if declared.shape is None or None in declared.shape:
        shape = "no shape" if declared.shape is None else f"shape {list(declared.shape)}"
        raise PorosError(
            f"the model declares {shape} for its input {declared.name}; "
            "give example inputs, or a range for each"
        )
    sizes = [size for size in declared.shape if size is not None]
    return Input(min=sizes, max=sizes, dtype=declared.dtype)


def _device_of(model: torch.nn.Module) -> torch.device | None:
    """Where the model's weights are, if it has any."""
    return next((tensor.device for tensor in [*model.parameters(), *model.buffers()]), None)
