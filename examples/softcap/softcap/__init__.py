"""A custom op. Models use it with or without poros_py."""

import torch


@torch.library.custom_op("softcap::softcap", mutates_args=())
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    """Near 0 the identity, and never beyond the cap."""
    return cap * torch.tanh(x / cap)


@softcap.register_fake
def _result_type(x: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.empty_like(x)
