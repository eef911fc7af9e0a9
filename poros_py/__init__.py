"""Compiles PyTorch and Paddle models to TensorRT, and shows that the result is right."""

from poros_py.errors import PorosError, Unsupported

__all__ = ["PorosError", "Unsupported"]
