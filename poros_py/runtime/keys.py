"""The keys under which a network's plan and kernels are kept.

They are made from the network as TensorRT holds it. That follows from the graph, the weights, the
options and the converters, so no change to any of those can be missed.
"""

import hashlib
import platform
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from poros_py.errors import PorosError
from poros_py.network.binding import IS_RTX, trt
from poros_py.network.network import Network
from poros_py.network.plan import Settings, profile_of
from poros_py.simulator.reading import can_read, read_layers

_HASHING_THREADS = 4


class Keys(NamedTuple):
    plan: str
    kernels: str
    """Leaves out the weights' values, so that new weights need no new kernels."""


def keys_of(net: Network, settings: Settings, device: torch.device) -> Keys | None:
    """None if a layer has settings that cannot be read back, as a plugin has."""
    try:
        layers = read_layers(net.raw, net.weights, with_types=False)
    except PorosError:
        return None
    if not all(can_read(layer.type) for layer in layers):
        return None
    weights = [weight for layer in layers for weight in layer.weights.values()]
    structure = _digest(
        (*_tensorrt(), settings),
        (net.exact_float32, [x.dtype for x in net.inputs], profile_of(net)),
        [_dimension_names(x.raw, x.ndim) for x in net.inputs],
        [(x.name, x.type, x.parameters, x.inputs, x.outputs, list(x.weights)) for x in layers],
        [(weight.dtype, weight.shape) for weight in weights],
    )
    gpu = _gpu(device)
    with ThreadPoolExecutor(_HASHING_THREADS) as pool:
        values = list(pool.map(_contents, weights))
    # An RTX plan serves every GPU; its kernels are compiled where it is loaded.
    return Keys(_digest(structure, values, None if IS_RTX else gpu), _digest(structure, gpu))


def machine_key(device: torch.device, *more: Any) -> str:
    return _digest(_tensorrt(), _gpu(device), more)


def _tensorrt() -> tuple[str, ...]:
    return trt.__name__, trt.__version__, platform.system(), platform.machine()


def _gpu(device: torch.device) -> Any:
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)


def _dimension_names(raw: Any, rank: int) -> list[str | None]:
    return [raw.get_dimension_name(axis) for axis in range(rank)]


def _contents(weight: torch.Tensor) -> bytes:
    return hashlib.sha256(weight.reshape(-1).view(torch.uint8).numpy().data).digest()


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
