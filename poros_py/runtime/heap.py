"""Returns the heap's free pages to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc would keep what TensorRT's compilers have freed, and more with each compile."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
