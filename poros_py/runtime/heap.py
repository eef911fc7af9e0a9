"""Returns the host memory that a compile or a context has done with."""

import ctypes
import gc
import platform

import torch

from poros_py.graph.torch_private import forget_shape_envs


def return_free_pages() -> None:
    """Returns freed memory to the system. glibc would keep it, in an arena for each thread."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def trim_heap() -> None:
    """Frees what a compile has done with. PyTorch would keep each trace's sizes."""
    forget_shape_envs()
    return_free_pages()


def collect_before_serving() -> None:
    """Runs the full garbage collection that a load makes due. It would stall a call for 0.3 s."""
    if torch.cuda.is_initialized():
        gc.collect()
        return_free_pages()
