"""Saves a live `paddle.nn.Layer`, so that it can be read as any other model."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from poros_py.errors import PorosError
from poros_py.frontends.paddle.block_arguments import copied_block_arguments
from poros_py.frontends.source import DeclaredInput
from poros_py.graph.types import dtype_name


def is_layer(model: object) -> bool:
    # Whoever holds a layer has imported Paddle already.
    paddle = sys.modules.get("paddle")
    return paddle is not None and isinstance(model, paddle.nn.Layer)


def save_layer(layer: Any, inputs: Sequence[DeclaredInput] | None, target: Path) -> None:
    paddle = sys.modules["paddle"]
    specs = [
        paddle.static.InputSpec(
            list(each.shape or ()), dtype_name(each.dtype or torch.float32), each.name
        )
        for each in inputs or ()
    ]
    try:
        with _evaluating(layer), copied_block_arguments(paddle):
            paddle.jit.save(layer, str(target.with_suffix("")), input_spec=specs or None)
    except Exception as error:  # Paddle runs the layer's own code, which may raise anything.
        cause = str(error).strip().rpartition("\n")[2].strip()
        raise PorosError(
            f"paddle.jit.save cannot save {type(layer).__name__} for these inputs: {cause}; "
            "fix the layer or the inputs until it can"
        ) from error


def run_layer(layer: Any, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
    """The layer's own result, by which verification notices what saving has changed."""
    paddle = sys.modules["paddle"]
    arguments = [paddle.from_dlpack(x.cpu().contiguous().clone()) for x in inputs]
    with _evaluating(layer), copied_block_arguments(paddle), paddle.no_grad():
        results = paddle.utils.flatten(layer(*(x.to(paddle.get_device()) for x in arguments)))
    outputs = tuple(from_dlpack(y.detach().cpu()).clone() for y in results if y is not None)
    return outputs[0] if len(outputs) == 1 else outputs


@contextmanager
def _evaluating(layer: Any) -> Iterator[None]:
    # Not eval(), which also switches a mode that the whole process shares.
    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    try:
        for part, _ in modes:
            part.training = False
        yield
    finally:
        for part, training in modes:
            part.training = training
