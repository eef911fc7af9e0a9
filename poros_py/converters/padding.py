"""Padding in every mode. A negative amount crops."""

import torch

from poros_py.network import Network, Size, Tensor, Unsupported, converter, trt

aten = torch.ops.aten


@converter(aten.pad.default)
def pad(net: Network, x: Tensor, amounts: list[Size], mode: str, value: Tensor | None) -> Tensor:
    if mode == "constant":
        return constant_pad(net, x, amounts, net.tensor(0) if value is None else value)
    return {"reflect": reflect, "replicate": replicate, "circular": circular}[mode](net, x, amounts)


@converter(aten.constant_pad_nd.default)
def constant_pad(net: Network, x: Tensor, amounts: list[Size], value: Tensor) -> Tensor:
    return net.pad(x, *_sides(amounts), fill=value)


@converter(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflect(net: Network, x: Tensor, amounts: list[Size]) -> Tensor:
    return net.pad(x, *_sides(amounts), trt.SampleMode.REFLECT)


@converter(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replicate(net: Network, x: Tensor, amounts: list[Size]) -> Tensor:
    return net.pad(x, *_sides(amounts), trt.SampleMode.CLAMP)


@converter(aten._pad_circular.default)
def circular(net: Network, x: Tensor, amounts: list[Size]) -> Tensor:
    # Unlike the other modes, this one reads only what the cropping leaves.
    cropped = net.pad(x, *_sides([amount.at_most(0) for amount in amounts]))
    if any(size.min < 1 for size in cropped.shape):
        raise Unsupported("its cropping can leave nothing to repeat")
    grown = _sides([amount.at_least(0) for amount in amounts])
    return net.pad(cropped, *grown, trt.SampleMode.WRAP)


def _sides(amounts: list[Size]) -> tuple[list[Size], list[Size]]:
    """The amounts before and after each axis; PyTorch lists them in pairs, from the last axis."""
    return amounts[0::2][::-1], amounts[1::2][::-1]
