"""Casts, and the ops that only copy or rename a tensor."""

from typing import Any

import torch

from poros_py.network import Network, Tensor, Unsupported, converter

aten = torch.ops.aten


@converter(aten._to_copy.default, aten.to.dtype, aten.to.device, aten.to.dtype_layout)
@converter(aten.to.other, aten.type_as.default, torch.ops.prims.convert_element_type.default)
def cast(net: Network, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.to(net.result.dtype)


@converter(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.alias_copy.default)
@converter(aten.detach.default, aten.detach_copy.default, aten.positive.default)
@converter(aten.lift_fresh.default, aten.lift_fresh_copy.default)
@converter(aten.resolve_conj.default, aten.resolve_neg.default, aten.conj.default)
def identity(net: Network, x: Tensor, **_: Any) -> Tensor:
    return x


@converter(aten.dropout.default, aten.feature_dropout.default)
@converter(aten.alpha_dropout.default, aten.feature_alpha_dropout.default)
def dropout(net: Network, x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Unsupported("it drops at random in training mode")
    return x


@converter(aten.native_dropout.default)
def native_dropout(net: Network, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    return dropout(net, x, p, train is not False), net.full(x.shape, True, torch.bool)


@converter(aten.copy.default)
def copy(net: Network, x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return source.to(x.dtype).expand(x.shape)
