"""Every private PyTorch name that poros_py uses, so that a new release breaks one file."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import _decomp
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "enable_python_dispatcher",
    "pytree",
    "size_functions",
]

Limits = Mapping[sympy.Symbol, tuple[int, int]]


def schema_of(op: OpOverload) -> Any:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return int(tensor.untyped_storage()._cdata)


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The op's own definition in terms of other ops, where it has one."""
    is_dispatched = torch._C._dispatch_has_kernel(op.name())  # TorchScript's own ops are not.
    return _without_modes(op) if is_dispatched and op._can_decompose() else None


@functools.cache
def _without_modes(op: OpOverload) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():  # A tracing mode would call the op itself again.
            return op.decompose(*args, **kwargs)

    return decompose


def table_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return _decomp.decomposition_table.get(op)


def interval_of(expr: sympy.Expr, limits: Limits) -> tuple[Any, Any]:
    """Bounds by interval arithmetic: safe, but not always tight."""
    bounds = bound_sympy(expr, {symbol: ValueRanges(*limits[symbol]) for symbol in limits})
    return bounds.lower, bounds.upper


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def declare_symbol(env: Any, symbol: sympy.Symbol, low: int, hint: int, high: int) -> None:
    """Replaces PyTorch's assumption that a size is at least 2 by the size's true range."""
    env.var_to_range[symbol] = ValueRanges(low, high)
    env.backed_var_to_val[symbol] = sympy.Integer(hint)


def intercept_guards(env: Any, record: Callable[[sympy.Basic, sympy.Basic], None]) -> None:
    """Sends each question asked of input sizes to `record`, with the example's answer.

    Left alone, the environment would narrow ranges in silence, and would answer later questions
    from earlier guards, so that a spurious guard could hide a real one.
    """
    evaluate = env.evaluate_expr

    def answer(expr: sympy.Basic, hint: Any = None, *args: Any, **kwargs: Any) -> sympy.Basic:
        symbols = expr.free_symbols
        if not symbols or not symbols <= env.backed_var_to_val.keys():
            return evaluate(expr, hint, *args, **kwargs)
        value = expr.xreplace(env.backed_var_to_val) if hint is None else sympy.sympify(hint)
        record(expr, value)
        return value

    env.evaluate_expr = answer


def on_traced_node(visit: Callable[[torch.fx.Node], None]) -> None:
    """Calls `visit` on each node that the running trace creates from now on."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    create = tracer.create_node

    def create_and_visit(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node: torch.fx.Node = create(*args, **kwargs)
        visit(node)
        return node

    tracer.create_node = create_and_visit


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Stops PyTorch's own GPU kernels from using TF32, which cuDNN does by default."""
    kernels = [("cuda", "conv"), ("cuda", "rnn"), ("cuda", "matmul")]
    before = [torch._C._get_fp32_precision_getter(*kernel) for kernel in kernels]
    for kernel in kernels:
        torch._C._set_fp32_precision_setter(*kernel, "ieee")
    try:
        yield
    finally:
        for kernel, precision in zip(kernels, before, strict=True):
            torch._C._set_fp32_precision_setter(*kernel, precision)


def op_database() -> list[Any]:
    """OpInfo. Importing it takes seconds, and freezes `torch.backends` flags for the process."""
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)
