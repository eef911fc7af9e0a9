"""The releases that poros_py works with, and the commands that install them.

It imports neither PyTorch nor TensorRT, since `poros doctor` runs where they are broken.
"""

import contextlib
import re
from importlib import metadata
from pathlib import Path

Version = tuple[int, ...]

SUPPORTED = {"torch": ((2, 11), (2, 15)), "tensorrt-rtx": ((1, 4), (1, 7))}
"""The first release that a plain install takes, and the first after those."""
OPTIONAL_RTX = (1, 7)
"""Works too, but has REFUSES_HOPPER, so a plain install leaves it out."""
_DEFAULT_CUDA, _CUDAS = 13, (12, 13)


def version_of(text: str) -> Version:
    """The major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def requirement(package: str, build: str = "") -> str:
    low, high = (".".join(map(str, version)) for version in SUPPORTED[package])
    return f"{package}{build}>={low},<{high}"


def rtx_command(cuda: str | None) -> str:
    """The command that installs TensorRT-RTX beside a PyTorch that was built with this CUDA."""
    wanted = version_of(cuda)[0] if cuda else _DEFAULT_CUDA
    if wanted not in _CUDAS or (wanted == _DEFAULT_CUDA and rtx_cuda() in (None, wanted)):
        return f"pip install '{requirement('tensorrt-rtx')}'"
    # Both builds have the same files, so the one that is installed last is the one in use.
    return f"pip install --force-reinstall '{requirement('tensorrt-rtx', f'-cu{wanted}')}'"


def rtx_cuda() -> int | None:
    """The major version of CUDA that TensorRT-RTX's library on disk was built with."""
    for cuda in _CUDAS:
        with contextlib.suppress(metadata.PackageNotFoundError, OSError):
            files = metadata.files(f"tensorrt-rtx-cu{cuda}-libs") or []
            library = max(files, key=lambda file: file.size or 0, default=None)
            if library and Path(library.locate()).stat().st_size == library.size:
                return cuda
    return None
