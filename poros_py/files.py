"""Writes that leave either the old file or the whole new one, and never replace an input."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_DRAFTS = f".{'[0-9a-f]' * 32}.part"
_SECONDS_TO_LOCK = 60


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. `durable` outlasts a power cut.

    Drafts that killed writers left in the same folder are removed.
    """
    path = Path(os.path.realpath(path))
    _remove_abandoned_drafts(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            _lock(file)
            with contextlib.suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if sys.platform != "win32":
                draft.replace(path)  # While it is still locked.
        if sys.platform == "win32":
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def same_file(first: Path, second: Path) -> bool:
    """Whether two paths name one file, through symbolic or hard links too. Neither need exist."""
    with contextlib.suppress(OSError):
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer holds a lock on its draft, which the system releases however the writer ends."""
    for draft in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError):
            status = draft.stat()
            # A writer locks its draft before the first byte.
            if status.st_size or status.st_mtime < time.time() - _SECONDS_TO_LOCK:
                with draft.open("r+b") as file:
                    is_abandoned = _lock(file)
                if is_abandoned:
                    draft.unlink()


def _lock(file: BinaryIO) -> bool:
    """Locks the file. False if another holds the lock, or the file system has none."""
    if sys.platform == "win32":
        return True  # There, an open file cannot be removed.
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
