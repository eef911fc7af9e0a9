"""A matmul for decompositions that stays in true float32 at every precision."""

import torch

from poros_py.network import Network, Tensor, Unsupported, converter


@torch.library.custom_op("poros::float32_matmul", mutates_args=())
def float32_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`x @ matrix`, for a matrix of rank 2."""
    return (x.double() @ matrix.double()).float()  # PyTorch's float32 may be TF32.


float32_matmul.register_fake(lambda x, matrix: x.new_empty(*x.shape[:-1], matrix.shape[1]))


@converter(torch.ops.poros.float32_matmul.default)
def exact_product(net: Network, x: Tensor, matrix: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        raise Unsupported("it is computed in float32")
    with net.true_float32():
        return net.matmul(x.reshape(-1, x.shape[-1]), matrix).reshape(net.result.shape)
