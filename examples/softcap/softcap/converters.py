"""poros_py imports this module, which pyproject.toml names, before it compiles or loads a model."""

import torch

import poros_py as poros
from poros_py.network import Network, Tensor, Unsupported


@poros.converter(torch.ops.softcap.softcap.default)
def softcap(net: Network, x: Tensor, cap: float) -> Tensor:
    if cap == 0:
        raise Unsupported("a cap of 0 divides by zero")
    return (x.float() / cap).tanh() * cap
