"""Plans and compiled kernels on disk, shared by processes.

An entry appears whole or not at all and carries its checksum, so no lock is needed.
"""

import contextlib
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from poros_py.environment import whole_number
from poros_py.files import replacing

FOLDER_VARIABLE = "POROS_CACHE_DIR"
LIMIT_VARIABLE = "POROS_CACHE_MB"
DEFAULT_LIMIT_MB = 10_000
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_CHECKSUM_BYTES = 32

log = logging.getLogger("poros_py")


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    limit: int
    """Bytes. The entries that were used longest ago make room."""

    @staticmethod
    def configured() -> "DiskCache | None":
        """The cache that the environment asks for, or None if its limit is 0."""
        megabytes = whole_number(LIMIT_VARIABLE, "megabytes")
        folder = (
            os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_path("poros_py") / "engines"
        )
        limit = (DEFAULT_LIMIT_MB if megabytes is None else megabytes) * 10**6
        return DiskCache(Path(folder).expanduser().absolute(), limit) if limit else None

    def get(self, key: str) -> bytes | None:
        """The entry, or None if it is missing or damaged."""
        try:
            with self._path(key).open("rb") as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        with contextlib.suppress(OSError):  # The folder may be read-only.
            os.utime(self._path(key))
        return data if checksum == _checksum(key, data) else None

    def put(self, key: str, data: bytes) -> None:
        if _CHECKSUM_BYTES + len(data) > self.limit:
            return
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self._path(key), durable=False) as file:
                file.write(_checksum(key, data))
                file.write(data)
            self._trim()
        except OSError as error:
            log.warning("poros_py: the cache in %s cannot be written: %s", self.folder, error)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.entry"

    def _trim(self) -> None:
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
                status = path.stat()
                if _ENTRY.fullmatch(path.name):
                    entries.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(entries, reverse=True):
            total += size
            if total > self.limit:
                path.unlink(missing_ok=True)


def _checksum(key: str, data: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(data)
    return digest.digest()
