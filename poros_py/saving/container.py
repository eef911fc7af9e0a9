"""A header with a checksum, and then one safetensors file."""

import hashlib
import os
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch

from poros_py.errors import PorosError

MAGIC = b"\x89POROS\r\n"
VERSION = 2
_HEADER = struct.Struct("<8sQQ32s")
"""The magic, the version, and the length and SHA-256 of the rest."""


def write_container(file: BinaryIO, tensors: Mapping[str, torch.Tensor]) -> None:
    body = safetensors.torch.save(dict(tensors))
    file.write(_HEADER.pack(MAGIC, VERSION, len(body), hashlib.sha256(body).digest()))
    file.write(body)


def read_container(file: BinaryIO, name: str | Path) -> dict[str, torch.Tensor]:
    """The tensors of a file.

    Nothing is parsed, and no claimed size allocated, until the checksum holds.
    """
    header = file.read(_HEADER.size)
    if not header.startswith(MAGIC):
        if zipfile.is_zipfile(file):
            raise PorosError(
                f"{name} was saved by PyTorch or by Baidu's Poros, whose engines cannot be read; "
                "compile the source model, and save that"
            )
        raise PorosError(f"{name} is not a .poros file; give one that `save` wrote")
    damaged = "{} is damaged: {}; copy or save it again"
    if len(header) < _HEADER.size:
        raise PorosError(damaged.format(name, "it ends within its header"))
    _, version, length, checksum = _HEADER.unpack(header)
    if not 1 <= version <= VERSION:
        raise PorosError(
            f"{name} has format version {version}, and this release reads up to {VERSION}; "
            "upgrade poros_py, or copy the file again if it is damaged"
        )
    if (found := file.seek(0, os.SEEK_END) - _HEADER.size) != length:
        raise PorosError(damaged.format(name, f"it has {found} bytes of data, not {length}"))
    file.seek(_HEADER.size)
    body = file.read()
    if hashlib.sha256(body).digest() != checksum:
        raise PorosError(damaged.format(name, "its checksum does not hold"))
    return safetensors.torch.load(body)
