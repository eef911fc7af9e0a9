"""Which GPU engines run on, and whether TensorRT supports it."""

import torch

from poros_py.errors import PorosError
from poros_py.requirements import OPTIONAL_RTX, Version, rtx_command, version_of

TURING, AMPERE, HOPPER = (7, 5), (8, 0), (9, 0)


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
    from poros_py.network.binding import IS_RTX, trt  # `poros doctor` may run without TensorRT.

    check_gpu(device, version_of(trt.__version__) if IS_RTX else None)
    return device


def check_gpu(device: torch.device, rtx: Version | None) -> None:
    """Raises unless this release of TensorRT-RTX, or with None classic TensorRT, runs on a GPU."""
    capability = torch.cuda.get_device_capability(device)
    if capability < TURING:
        why = (
            "which TensorRT does not support; use a GPU of 7.5 or later (8.0 for TensorRT-RTX), "
            "or the simulator"
        )
    elif rtx and capability < AMPERE:
        # NVIDIA's support matrix. A dynamic float32 matmul there gives zeros, and no error.
        why = (
            "on which TensorRT-RTX has no float32 matmul and no bfloat16; install classic TensorRT "
            "and set POROS_TENSORRT=tensorrt, or use a GPU of 8.0 (Ampere) or later"
        )
    elif rtx and rtx >= OPTIONAL_RTX and capability == HOPPER:
        why = f"which TensorRT-RTX refuses from 1.7 on; run: {rtx_command(torch.version.cuda)}"
    else:
        return
    name, (major, minor) = torch.cuda.get_device_name(device), capability
    raise PorosError(f"{name} has compute capability {major}.{minor}, {why}")
