"""Reads the text of an `--input`."""

import math
import re
from pathlib import Path

import numpy
import torch

from poros_py.errors import PorosError, first_line
from poros_py.graph.inputs import MAX_ELEMENTS, Input

_NAMED = re.compile(r"\s*([\w./-]+)\s*=(.*)", re.DOTALL)
_DTYPE = re.compile(r"(?:torch\.)?\b([a-wyz][a-z]*\d*)\b")
_BETWEEN_AXES = re.compile(r"\s*[x\N{MULTIPLICATION SIGN}*,]\s*|\s+")
_WITHIN_A_RANGE = re.compile(r"(?<=\d)(?:\s*\.{2,3}\s*|[-:])(?=\d)")
_AXIS = re.compile(r"[0-9]{1,18}(~[0-9]{1,18}){0,2}")
_SIZE = re.compile(r"[0-9]{1,18}")
_SHORT_NAMES = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
    "u8": "uint8",
}
_DTYPES = {getattr(torch, name) for name in (*_SHORT_NAMES.values(), "bool")}


def split_name(text: str) -> tuple[str | None, str]:
    named = _NAMED.fullmatch(text)
    return (named[1], named[2]) if named and not Path(text).exists() else (None, text)


def parse_input(text: str, declared: torch.dtype | None = None) -> Input | torch.Tensor:
    """Reads one `--input`. `declared` is the dtype to use if the text has none."""
    if text.strip().lower().endswith(".npy"):
        return _load_array(Path(text.strip()).expanduser())
    shape, dtype = text.lower(), declared
    if found := _DTYPE.search(shape):
        dtype, shape = _dtype(found[1], text), shape[: found.start()] + shape[found.end() :]
    shape = _WITHIN_A_RANGE.sub("~", shape)  # So that spaces around the dots part no axes.
    sizes = shape.strip().strip("[](),:@ ")
    axes = _BETWEEN_AXES.split(sizes) if sizes else []
    is_scalar = re.search(r"\[\s*\]|\(\s*\)", shape)
    if not (axes or is_scalar) or not all(map(_AXIS.fullmatch, axes)):
        raise PorosError(
            f"--input {text!r} is no shape; write sizes as in 1x3x224x224, a size that varies as "
            "min..max or min..opt..max, and [] for a scalar"
        )
    ranges = [[int(size) for size in axis.split("~")] for axis in axes]
    low, high = [axis[0] for axis in ranges], [axis[-1] for axis in ranges]
    if math.prod(high) > MAX_ELEMENTS:
        raise PorosError(
            f"--input {text!r} has over {MAX_ELEMENTS} elements, TensorRT's limit; make it smaller"
        )
    opt = [axis[1] if len(axis) == 3 else axis[-1] for axis in ranges]
    try:
        return Input(min=low, opt=opt, max=high, dtype=dtype)
    except PorosError as error:
        raise PorosError(f"--input {text!r}: {str(error).partition(': ')[2]}") from None


def parse_shapes(text: str) -> list[tuple[int, ...]]:
    """Reads one `--pin`: a shape for each input."""
    shapes = [_BETWEEN_AXES.split(each.strip()) for each in text.lower().split(",")]
    if not all(_SIZE.fullmatch(size) for shape in shapes for size in shape if shape != ["[]"]):
        raise PorosError(
            f"--pin {text!r} is no shape; write 6x3x224x224, or 4x64,4x64 for two inputs"
        )
    return [() if shape == ["[]"] else tuple(map(int, shape)) for shape in shapes]


def _dtype(name: str, text: str) -> torch.dtype:
    dtype = vars(torch).get(_SHORT_NAMES.get(name, name))
    if not isinstance(dtype, torch.dtype) or dtype not in _DTYPES:
        raise PorosError(
            f"--input {text!r} has {name!r}, which is neither a size nor a dtype; "
            "write one as in 1x128:int64, with float32, float16, bfloat16, int64, int32 or bool"
        )
    return dtype


def _load_array(path: Path) -> torch.Tensor:
    try:
        # Mapping the file checks the size that it claims before anything is allocated.
        return torch.tensor(numpy.load(path, mmap_mode="r", allow_pickle=False))
    except (OSError, ValueError, TypeError, EOFError, RuntimeError) as error:
        raise PorosError(
            f"--input {path} cannot be read ({first_line(error)}); save numbers with numpy.save"
        ) from error
