"""Opens what the user gives `save` and `load`: a path, or an open binary file."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from poros_py.errors import PorosError
from poros_py.files import replacing

File = str | os.PathLike[str] | BinaryIO


@contextlib.contextmanager
def reading(path: File) -> Iterator[tuple[BinaryIO, str | Path]]:
    """Yields a file that can seek, and its name for errors. An open file is read to its end."""
    name = Path(path).expanduser() if isinstance(path, str | os.PathLike) else "the open file"
    try:
        if isinstance(name, Path):
            with name.open("rb") as file:
                yield file, name
        elif data := _binary_file(path, "read").read():
            yield io.BytesIO(data), name
        else:
            raise PorosError("the open file is at its end; call seek(0) on it first")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PorosError(f"{name} cannot be read ({cause}); give a saved model") from error


@contextlib.contextmanager
def writing(path: File) -> Iterator[BinaryIO]:
    """Yields a file to write. At a path, a failed or killed write leaves the old file."""
    if isinstance(path, str | os.PathLike):
        try:
            with replacing(path := Path(path).expanduser()) as file:
                yield file
        except OSError as error:
            raise PorosError(
                f"{path} cannot be written ({error.strerror}); what was there is unchanged"
            ) from error
    else:
        try:
            yield _binary_file(path, "write")
        except (OSError, ValueError) as error:
            raise PorosError(f"the file cannot be written ({error}); open it with 'wb'") from error


def _binary_file(file: Any, method: str) -> Any:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise PorosError(f"path is a {type(file).__name__}; give a path, or an open binary file")
    return file
