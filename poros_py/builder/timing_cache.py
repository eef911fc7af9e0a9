"""Classic TensorRT's timing cache, which spares a build from timing the kernels that another timed.

The builder's worker imports this, so it imports neither PyTorch nor TensorRT.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from poros_py.files import replacing


@contextlib.contextmanager
def timing_cache(config: Any, path: str | None) -> Iterator[None]:
    """Gives a builder's config the timings in a file, and writes them back after the build."""
    if path is None:
        yield
        return
    file, saved = Path(path), b""
    with contextlib.suppress(OSError):
        saved = file.read_bytes()
    cache = config.create_timing_cache(saved)
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):
        # The file is damaged, or from another driver.
        config.set_timing_cache(cache := config.create_timing_cache(b""), ignore_mismatch=False)
    yield
    with contextlib.suppress(OSError):  # The cache of plans warns of a folder that is read-only.
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(file, durable=False) as written:
            written.write(cache.serialize())
