"""The keys under which a network's plan and kernels are kept.

They are made from the network as TensorRT holds it. That follows from the graph, the weights, the
options and the converters, so no change to any of those can be missed.
"""

import hashlib
import os
import platform
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from poros_py.network.binding import IS_RTX, trt
from poros_py.network.records import NetworkRecord

_HASHING_THREADS = 4


@dataclass(frozen=True)
class Settings:
    """The builder's settings. Their `repr` is part of the keys that saved files hold."""

    workspace_bytes: int | None = None
    describes_layers: bool = False
    version: int = 1
    """Of `replay.config_of`."""
    timing_cache: str | None = field(default=None, repr=False)
    """The path of classic TensorRT's."""


class Keys(NamedTuple):
    plan: str
    kernels: str
    """Leaves out the weights' values, so that new weights need no new kernels."""

    @property
    def verdict(self) -> str:
        """Of the reason that there is no plan."""
        return _digest(self.kernels, "verdict")


def keys_of(network: NetworkRecord, settings: Settings, device: torch.device) -> Keys:
    """The network's keys. Unless all of its settings were read, they are never met again."""
    layers = network.layers
    weights = [weight for layer in layers for weight in layer.weights.values()]
    shapes = [(weight.dtype, weight.shape) for weight in weights]
    shapes += [(parts.source.shape, parts[2:]) for parts in network.bound.values()]  # type: ignore[misc]
    # The plan does not hold these, but its key also stands for what was verified.
    weights += {id(parts.source): parts.source for parts in network.bound.values()}.values()
    structure = _digest(
        (*_tensorrt(), settings if network.is_complete else uuid.uuid4()),
        (network.exact_float32, [x.dtype for x in network.inputs], network.profile),
        [list(x.dimension_names) for x in network.inputs],
        [(x.name, x.type, x.parameters, x.inputs, x.outputs, list(x.weights)) for x in layers],
        shapes,
        *network.pinned,
    )
    gpu = _gpu(device)
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        # No PyTorch op runs in the threads: in a forked process they would race for its pool.
        values = list(pool.map(lambda x: hashlib.sha256(x).digest(), map(bytes_of, weights)))
    # An RTX plan serves every GPU; its kernels are compiled where it is loaded.
    return Keys(_digest(structure, values, None if IS_RTX else gpu), _digest(structure, gpu))


def machine_key(device: torch.device, *more: Any) -> str:
    return _digest(_tensorrt(), _gpu(device), more)


def _tensorrt() -> tuple[str, ...]:
    override = os.environ.get("NVIDIA_TF32_OVERRIDE")  # TensorRT writes it into the plan.
    names = trt.__name__, trt.__version__, platform.system(), platform.machine()
    return names if override is None else (*names, override)


def _gpu(device: torch.device) -> Any:
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)


def bytes_of(weight: torch.Tensor) -> memoryview:
    return weight.detach().reshape(-1).view(torch.uint8).numpy().data


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
