"""Saves a live `paddle.nn.Layer`, so that it can be read as any other model."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poros_py.errors import PorosError
from poros_py.frontends.source import DeclaredInput


def is_layer(model: object) -> bool:
    # Whoever holds a layer has imported Paddle already.
    paddle = sys.modules.get("paddle")
    return paddle is not None and isinstance(model, paddle.nn.Layer)


def save_layer(layer: Any, inputs: Sequence[DeclaredInput] | None, target: Path) -> None:
    paddle = sys.modules["paddle"]
    specs = inputs and [
        paddle.static.InputSpec(
            declared.shape, str(declared.dtype).removeprefix("torch."), declared.name
        )
        for declared in inputs
    ]
    modes = [(part, part.training) for part in layer.sublayers(include_self=True)]
    try:
        layer.eval()
        paddle.jit.save(layer, str(target.with_suffix("")), input_spec=specs)
    except Exception as error:  # Paddle runs the layer's own code, which may raise anything.
        cause = str(error).strip().rpartition("\n")[2].strip()
        raise PorosError(
            f"paddle.jit.save cannot save {type(layer).__name__} for these inputs: {cause}; "
            "mend the layer or the inputs until it can"
        ) from error
    finally:
        for part, training in modes:
            part.training = training
