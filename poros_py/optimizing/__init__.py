"""`poros.optimize`: watches a model run, and puts engines in the largest parts of a copy of it."""

from poros_py.optimizing.api import load, optimize

__all__ = ["load", "optimize"]
