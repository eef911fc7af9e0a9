"""Which GPU engines run on, and whether TensorRT supports it."""

import torch

from poros_py.errors import PorosError

OLDEST_CAPABILITY = (7, 5)


def usable_gpu(preferred: torch.device) -> torch.device:
    """The preferred device if it is a GPU, else the current one."""
    if not torch.cuda.is_available():
        cause = "finds none" if torch.version.cuda else "was built without CUDA"
        raise PorosError(
            f"the GPU was asked for, but PyTorch {cause}; run `poros doctor`, or use the simulator"
        )
    is_chosen = preferred.type == "cuda" and preferred.index is not None
    device = preferred if is_chosen else torch.device("cuda", torch.cuda.current_device())
    if is_chosen and device.index >= (count := torch.cuda.device_count()):
        raise PorosError(f"there is no {device}; name one of the {count} visible GPUs")
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < OLDEST_CAPABILITY:
        raise PorosError(
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, which "
            "TensorRT does not support; use a GPU of 7.5 (Turing) or later, or the simulator"
        )
    return device
