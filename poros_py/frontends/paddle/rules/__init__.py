"""What each Paddle op means, as PyTorch calls. The semantics are those of Paddle 3.3.1."""

from poros_py.frontends.paddle.rules import (  # noqa: F401 (importing registers them)
    activation,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    reduction,
    resize,
    shape,
    slicing,
)
