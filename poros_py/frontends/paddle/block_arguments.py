"""A guard against a use after free in Paddle 3.3.1's `while_loop`.

`Block.args` returns objects that point into the block's own vector, which moves when the loop
gains a variable. If the loop's results are then put at the old address, pybind11 returns the stale
object for one of them. Saving crashes, or raises "Not found key in IRMapping".
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

from poros_py.graph.switches import Switch, attribute


def copied_block_arguments(paddle: Any) -> AbstractContextManager[None]:
    """A scope in which `Block.args` returns copies, which own their memory."""
    return _switch(paddle.pir.Block).held()


@functools.cache
def _switch(block_class: Any) -> Switch:
    references = block_class.args

    def copies(block: Any) -> list[Any]:
        return [argument._clone() for argument in references(block)]

    return Switch(attribute(block_class, "args", copies))
