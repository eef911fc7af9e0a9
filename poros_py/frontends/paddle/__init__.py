"""Paddle models, read from their files and run as PyTorch calls."""

from poros_py.frontends.paddle import folding, rules  # noqa: F401 (importing registers them)
from poros_py.frontends.paddle.loading import is_paddle_model, load_paddle
from poros_py.frontends.paddle.registry import paddle_rule

__all__ = ["is_paddle_model", "load_paddle", "paddle_rule"]
