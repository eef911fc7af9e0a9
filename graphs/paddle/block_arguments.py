"""A guard against a use after free in Paddle 3.3.1's `while_loop`.

`Block.args` returns objects that point into the block's own vector, which moves when the loop
gains a variable. If the loop's results are then put at the old address, pybind11 returns the stale
object for one of them. Saving crashes, or raises "Not found key in IRMapping".
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


@contextmanager
def copied_block_arguments(paddle: Any) -> Iterator[None]:
    """Makes `Block.args` return copies, which own their memory."""
    references = paddle.pir.Block.args

    def copies(block: Any) -> list[Any]:
        return [argument._clone() for argument in references(block)]

    with mock.patch.object(paddle.pir.Block, "args", copies):
        yield
