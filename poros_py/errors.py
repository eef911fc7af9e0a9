"""The errors that poros_py raises on purpose."""


class PorosError(Exception):
    """The base of every error raised on purpose. Its message names the cause and the fix."""


class Unsupported(PorosError):
    """Raised by a converter for arguments that it cannot convert exactly; the op falls back."""


class BuildError(PorosError):
    """TensorRT refused to build a network or to create its context."""


class MismatchError(PorosError):
    """The compiled model's result differs from its source's."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to what fits in one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), repr(error))
