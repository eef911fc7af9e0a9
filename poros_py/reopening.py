"""Opens a saved model for the tools that check, inspect or time one."""

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from poros_py.compiler import Compilation
from poros_py.errors import PorosError
from poros_py.graph.inputs import Input, example_of
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Ranges, bounds, corner
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import TensorType, dtype_name
from poros_py.network.registry import load_entry_points
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.saving.container import MAGIC
from poros_py.saving.document import Saved, read_model
from poros_py.verification.graph_oracle import graph_as_source


def is_saved_model(model: Any) -> bool:
    """Whether it is the path of a file that `save` wrote, whatever its suffix."""
    if not isinstance(model, str | os.PathLike):
        return False
    with contextlib.suppress(OSError, ValueError):  # A string may be IR text.
        if (path := Path(model).expanduser()).is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC or path.suffix == ".poros"
    return False


def reopened(
    path: str | os.PathLike[str],
    examples: Any = None,
    executor: str = "auto",
    *,
    precision: str | None = None,
    torch_ops: Any = (),
    **others: Any,
) -> Compilation:
    """The saved graph, lowered again, with that graph in PyTorch as its source.

    The file's plans are used wherever they still hold. `examples` gives values for its inputs;
    the shapes stay the file's.
    The other arguments change its options: `torch_ops` adds to the file's own.
    """
    asked = Options.of(executor=executor, precision=precision, torch_ops=torch_ops, **others)
    if asked.checks:
        raise PorosError(f"checks cannot be added to {path}; compile its source with them")
    saved = _read(Path(path).expanduser(), asked.device)
    captured, own = saved.captured, saved.captured.options
    changes = {name: getattr(asked, name) for name in others}
    changes |= {
        "precision": precision or own.precision,
        "torch_ops": own.torch_ops | asked.torch_ops,
    }
    options = dataclasses.replace(own, **changes)
    # What verification moved in one precision says nothing of another.
    is_same = options.precision == own.precision
    captured = dataclasses.replace(
        captured,
        options=options,
        overrides=captured.overrides if is_same else [Overrides() for _ in captured.variants],
        agreement=[],
        examples=_examples(captured.signature, examples, path),
    )
    given, variants = graph_as_source(captured)
    return Compilation(dataclasses.replace(captured, variants=variants), given, saved.engines)


def _read(path: Path, device: torch.device) -> Saved:
    load_entry_points()  # They may define ops.
    try:
        with path.open("rb") as file:
            return read_model(file, path, device)
    except OSError as error:
        raise PorosError(f"{path} cannot be read ({error.strerror}); give a saved model") from error


def _examples(signature: Signature, examples: Any, path: Any) -> list[Any] | None:
    """One for each input. Those without values get random ones, as in a compile."""
    order = {name: index for index, name in enumerate(signature.layouts)}

    def in_order(value: Any) -> Any:
        is_keywords = isinstance(value, dict) and value.keys() <= order.keys()
        return (
            [value[name] for name in sorted(value, key=order.__getitem__)] if is_keywords else value
        )

    ordered = pytree.tree_map(in_order, examples, is_leaf=lambda each: isinstance(each, dict))
    given = [x for x in pytree.tree_leaves(ordered) if isinstance(x, torch.Tensor | Input | None)]
    types, ranges = signature.inputs, signature.ranges
    if all(each is None for each in given):
        return None
    if len(given) > len(types):
        given = [each for each in given if each is not None]
    pairs = list(zip(given, types.values(), strict=False))
    if len(given) != len(types) or not all(_fits(*pair, ranges) for pair in pairs):
        listed = ", ".join(f"{name} is {_described(each, ranges)}" for name, each in types.items())
        raise PorosError(
            f"{path} takes other inputs ({listed}); give none, or compile its source again"
        )
    values = [None if each is None else example_of(each) for each in given]
    return [
        Input(min=shape, max=shape, dtype=type.dtype) if value is None else value
        for value, type in zip(values, types.values(), strict=True)
        for shape in [type.shape_at(corner(ranges, "opt"))]
    ]


def _fits(given: torch.Tensor | Input | None, type: TensorType, ranges: Ranges) -> bool:
    if given is None:
        return True
    example = example_of(given)
    shapes = (given.min, given.max) if isinstance(given, Input) else (given.shape,)
    limits = [bounds(dim, ranges) for dim in type.shape]
    return (example is None or example.dtype == type.dtype) and all(
        len(shape) == len(limits)
        and all(low <= size <= high for size, (low, high) in zip(shape, limits, strict=True))
        for shape in shapes
    )


def _described(type: TensorType, ranges: Ranges) -> str:
    limits = (bounds(dim, ranges) for dim in type.shape)
    sizes = (str(low) if low == high else f"{low}..{high}" for low, high in limits)
    return f"{dtype_name(type.dtype)}[{', '.join(sizes)}]"
