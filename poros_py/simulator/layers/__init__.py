"""One evaluator for each type of layer. Importing a family registers it."""

from poros_py.simulator.layers import (  # noqa: F401
    convolution,
    indexing,
    matmul,
    normalization,
    pointwise,
    reductions,
    resampling,
    shapes,
    sources,
)
from poros_py.simulator.layers.common import EVALUATORS, Fault

__all__ = ["EVALUATORS", "Fault"]
