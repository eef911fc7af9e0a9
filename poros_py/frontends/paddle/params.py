"""Reads and writes `.pdiparams`: nameless tensor records, back to back."""

import math
import struct
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import torch

from poros_py.errors import PorosError
from poros_py.frontends.paddle.program import Parameter
from poros_py.frontends.paddle.reader import MAX_RANK

_DTYPES = {
    0: torch.bool,
    1: torch.int16,
    2: torch.int32,
    3: torch.int64,
    4: torch.float16,
    5: torch.float32,
    6: torch.float64,
    20: torch.uint8,
    21: torch.int8,
    22: torch.bfloat16,
    23: torch.complex64,
    24: torch.complex128,
}
_DTYPE_FIELD, _DIM_FIELD = 0x08, 0x10
_MAX_VARINT_BYTES = 10
_MAX_DESCRIPTOR_BYTES = (1 + MAX_RANK) * (1 + _MAX_VARINT_BYTES)
_HEADER = struct.Struct("<IQIi")
_MEND = "use the weights that were saved with this program"


def read_weights(
    model: Path, parameters: Collection[Parameter], stored_names: Collection[str] = ()
) -> dict[str, torch.Tensor]:
    """The weights saved beside `model`, in one file or in one file each.

    `stored_names` are the names that a combined file may hold besides those of `parameters`.
    """
    names = sorted({parameter.name for parameter in parameters})
    if not names:
        return {}
    combined = model.with_suffix(".pdiparams")
    if not combined.exists() and model.stem == "__model__":
        files = {name: _separate_file(model, name) for name in names}
        weights = {name: _read_named(file, [[name]])[name] for name, file in files.items()}
    else:
        files = dict.fromkeys(names, combined)
        weights = _read_named(combined, [names, sorted({*names, *stored_names})])
    for parameter in parameters:
        found = weights[parameter.name] = _as_declared(weights, parameter)
        if (found.dtype, found.shape) != (parameter.dtype, parameter.shape):
            raise PorosError(
                f"{files[parameter.name]} does not match {model.name}: {parameter.name!r} should "
                f"be {parameter.dtype} {list(parameter.shape)} and is "
                f"{found.dtype} {list(found.shape)}; {_MEND}"
            )
    return {name: weights[name] for name in names}


def _as_declared(weights: dict[str, torch.Tensor], parameter: Parameter) -> torch.Tensor:
    """The weight in the shape and dtype that the program declares.

    PaddleSlim stores a vector of scales as a row, and a quantised float weight as int8.
    """
    name, found = parameter.name, weights[parameter.name]
    if name.endswith(("@scale", "@zero_point")) and found.numel() == math.prod(parameter.shape):
        return found.view(parameter.shape)
    if f"{name}@scale" in weights and found.dtype == torch.int8:
        return found.to(parameter.dtype)
    return found


def write_weights(path: Path, weights: dict[str, torch.Tensor]) -> None:
    codes = {dtype: code for code, dtype in _DTYPES.items()}
    with path.open("wb") as file:
        for _, tensor in sorted(weights.items()):
            fields = [_DTYPE_FIELD, codes[tensor.dtype]]
            fields += [number for size in tensor.shape for number in (_DIM_FIELD, size)]
            descriptor = bytes(byte for number in fields for byte in _varint_bytes(number))
            file.write(_HEADER.pack(0, 0, 0, len(descriptor)) + descriptor)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def _separate_file(model: Path, name: str) -> Path:
    if Path(name).name != name or not name.isprintable():
        raise PorosError(
            f"{model} names a parameter {name!r}, which is not a file name; "
            "save the model with its parameters combined"
        )
    return model.parent / name


def _read_named(path: Path, orders: Sequence[Sequence[str]]) -> dict[str, torch.Tensor]:
    """Names a file's records by whichever of `orders` has as many; the longest comes last."""
    tensors: list[torch.Tensor] = []
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            while file.tell() < size and len(tensors) <= len(orders[-1]):
                tensors.append(_read_record(file, size))
    except OSError as error:
        raise PorosError(
            f"cannot read {path}: {error.strerror}; keep the weights beside the program"
        ) from None
    except ValueError as error:
        raise PorosError(
            f"{path} is truncated or damaged at tensor {len(tensors)}: {error}; copy it again"
        ) from None
    for names in orders:
        if len(names) == len(tensors):
            return dict(zip(names, tensors, strict=True))
    count = "more" if len(tensors) > len(orders[-1]) else len(tensors)
    raise PorosError(
        f"{path} does not match its program, which has {len(orders[0])} parameters: "
        f"the file holds {count}; {_MEND}"
    )


def _read_record(file: BinaryIO, file_size: int) -> torch.Tensor:
    def present(count: int) -> int:
        if count > (left := file_size - file.tell()):
            raise ValueError(f"it needs {count} bytes and {left} are left")
        return count

    *zeros, length = _HEADER.unpack(file.read(present(_HEADER.size)))
    if any(zeros) or not 0 < length <= _MAX_DESCRIPTOR_BYTES:
        raise ValueError("it does not start as a dense tensor does")
    dtype, shape = _descriptor(file.read(present(length)))
    data = bytearray(present(math.prod(shape) * dtype.itemsize))
    if not data:
        return torch.empty(shape, dtype=dtype)
    file.readinto(data)  # type: ignore[attr-defined]
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _descriptor(message: bytes) -> tuple[torch.dtype, list[int]]:
    numbers = list(_varints(message))
    tags, values = numbers[::2], numbers[1::2]
    if not values or tags != [_DTYPE_FIELD] + [_DIM_FIELD] * (len(values) - 1):
        raise ValueError("its descriptor is malformed")
    code, *shape = values
    if code not in _DTYPES:
        raise ValueError(f"its type code {code} is unknown")
    if math.prod(size or 1 for size in shape) >= 2**56:
        raise ValueError(f"no tensor has the shape {shape}")
    return _DTYPES[code], shape


def _varints(message: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in message:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0


def _varint_bytes(number: int) -> Iterator[int]:
    while number >= 0x80:
        yield number & 0x7F | 0x80
        number >>= 7
    yield number
