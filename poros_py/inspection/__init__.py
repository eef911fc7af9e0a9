"""Shows how a model lowers, from its own ops to TensorRT's layers, alone or beside another."""

from poros_py.inspection.api import Diff, Inspection, diff, inspect

__all__ = ["Diff", "Inspection", "diff", "inspect"]
