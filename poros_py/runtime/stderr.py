"""Keeps what TensorRT's runtime writes straight to stderr from the user, while a model compiles."""

import contextlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator

from poros_py.network.binding import tensorrt_log

_NOISE = re.compile(
    rb"^.*(?:cudnn_|cuDNN graph|myelin|tensorrt|nvrtc|ptxas|engine config).*\n?(?:^[ \t{}].*\n?)*",
    re.IGNORECASE | re.MULTILINE,
)
_diverting = threading.Lock()


@contextlib.contextmanager
def without_tensorrts_noise() -> Iterator[None]:
    """Logs TensorRT's lines at DEBUG. Any other, as from another thread, is passed on after."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux" and sys.__stderr__ and _diverting.acquire(blocking=False):
            stack.callback(_diverting.release)
            with contextlib.suppress(OSError):  # A model must load on a read-only file system.
                stack.enter_context(_diverted())
        yield


@contextlib.contextmanager
def _diverted() -> Iterator[None]:
    # Not os.memfd_create, which conda's builds of Python lack.
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        try:
            os.dup2(held.fileno(), 2)
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_NOISE.sub(b"", text := held.read()))
            for noise in _NOISE.findall(text):
                tensorrt_log.debug("%s", noise.decode(errors="replace").rstrip())
