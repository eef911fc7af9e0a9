"""Inputs and weights for the cases."""

import torch

from poros_py.graph.inputs import Input
from poros_py.testing.paddle import PaddleCase


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(low, high, *shape, dtype=torch.int64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(low, high, shape, dtype=dtype, generator=generator)


def dynamic_input(*sizes, dtype=torch.float32, names=None):
    """Each size is a number, or its (min, opt, max)."""
    triples = [(size,) * 3 if isinstance(size, int) else size for size in sizes]
    low, usual, high = zip(*triples, strict=True)
    return Input(min=low, opt=usual, max=high, dtype=dtype, names=names)


def weight(paddle, *shape):
    return paddle.create_parameter(shape, "float32")


class Catalogue(list):
    """A list of cases that its `case` decorator adds to."""

    def __init__(self, prefix, is_legacy=False):
        super().__init__()
        self.prefix, self.is_legacy = prefix, is_legacy

    def add(self, name, build, *inputs):
        self.append(PaddleCase(f"{self.prefix}-{name}", build, inputs, self.is_legacy))
        return self[-1]

    def case(self, *inputs):
        return lambda build: self.add(build.__name__, build, *inputs)
