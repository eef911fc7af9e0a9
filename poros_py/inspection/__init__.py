"""Shows how a model lowers to TensorRT's layers, and finds where two models' values part."""

from poros_py.inspection.api import Diff, Inspection, diff, inspect
from poros_py.inspection.porting.copying import copy_weights

__all__ = ["Diff", "Inspection", "copy_weights", "diff", "inspect"]
