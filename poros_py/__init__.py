"""Compiles PyTorch and Paddle models to TensorRT, and shows that the result is right."""

from typing import TYPE_CHECKING

from poros_py._lazy import lazy_attributes
from poros_py.errors import MismatchError, PorosError, Unsupported

if TYPE_CHECKING:
    from poros_py import compat, testing
    from poros_py.api import compile
    from poros_py.compiled import CompiledModel
    from poros_py.frontends.paddle import paddle_rule
    from poros_py.graph.inputs import Input
    from poros_py.inspection import copy_weights, diff, inspect
    from poros_py.network.registry import converter
    from poros_py.optimizing.api import optimize
    from poros_py.optimizing.loading import load
    from poros_py.report import Report
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "CompiledModel": "poros_py.compiled",
            "Input": "poros_py.graph.inputs",
            "Report": "poros_py.report",
            "compat": "poros_py.compat",
            "compile": "poros_py.api",
            "converter": "poros_py.network.registry",
            "copy_weights": "poros_py.inspection",
            "diff": "poros_py.inspection",
            "inspect": "poros_py.inspection",
            "load": "poros_py.optimizing.loading",
            "optimize": "poros_py.optimizing.api",
            "paddle_rule": "poros_py.frontends.paddle",
            "testing": "poros_py.testing",
        },
    )

__all__ = [
    "CompiledModel",
    "Input",
    "MismatchError",
    "PorosError",
    "Report",
    "Unsupported",
    "compat",
    "compile",
    "converter",
    "copy_weights",
    "diff",
    "inspect",
    "load",
    "optimize",
    "paddle_rule",
    "testing",
]
