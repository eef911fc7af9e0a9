"""Tells what a model's file is by what it holds, since suffixes such as .pt and .pth are shared."""

import enum
import pickletools
import re
import zipfile
from pathlib import Path

_HEAD_BYTES = 65536
_OLD_TORCH_SAVE = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
"""The pickled magic number that starts a file of `torch.save` from before it wrote zip files."""
_IR = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+graph\s*\(")


class Kind(enum.Enum):
    TORCHSCRIPT = enum.auto()
    EXPORTED = enum.auto()
    IR = enum.auto()
    COMPILED = enum.auto()
    STATE_DICT = enum.auto()
    PICKLE = enum.auto()
    """Anything else that `torch.save` wrote, such as a whole `nn.Module`."""
    SAFETENSORS = enum.auto()


_BY_SUFFIX = {
    **dict.fromkeys((".pt", ".pth", ".ts", ".torchscript", ".jit"), Kind.TORCHSCRIPT),
    ".pt2": Kind.EXPORTED,
    ".ir": Kind.IR,
    ".poros": Kind.COMPILED,
}


def kind_of(path: Path) -> Kind | None:
    """The suffix counts only if the contents say nothing, so that its loader names the damage."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    found = None
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        found = _kind_of_archive(path)
    elif head.startswith(b"\x89POROS"):
        found = Kind.COMPILED
    elif _OLD_TORCH_SAVE in head[:32]:
        found = Kind.PICKLE
    elif head[4:10] == b'\0\0\0\0{"':
        found = Kind.SAFETENSORS
    elif _IR.match(head):
        found = Kind.IR
    return found or _BY_SUFFIX.get(path.suffix.lower())


def _kind_of_archive(path: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.partition("/")[2] or name: name for name in archive.namelist()}
            if "constants.pkl" in members:
                return Kind.TORCHSCRIPT
            if "archive_format" in members or "serialized_exported_program.json" in members:
                return Kind.EXPORTED
            if "data.pkl" in members:
                with archive.open(members["data.pkl"]) as file:
                    return Kind.STATE_DICT if _starts_a_dict(file.read(256)) else Kind.PICKLE
    except (zipfile.BadZipFile, ValueError, RuntimeError):
        pass
    return None


def _starts_a_dict(pickled: bytes) -> bool:
    """Reads the first opcode, and runs nothing."""
    opcodes = (
        each for each in pickletools.genops(pickled) if each[0].name not in ("PROTO", "FRAME")
    )
    opcode, argument, _ = next(opcodes)
    return opcode.name == "EMPTY_DICT" or str(argument).startswith("collections")
