"""The private PyTorch names with which a trace is watched and repaired."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import sympy
import torch
from torch._higher_order_ops.utils import _maybe_run_with_interpreter
from torch._library.fake_impl import FakeImplCtx
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import (
    ProxyTorchDispatchMode,
    get_proxy_mode,
    make_fx,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions as size_functions

from poros_py.graph.switches import Switch, attribute
from poros_py.graph.torch_private import for_real, shape_env

__all__ = ["TorchDispatchMode"]

CAUSAL_MASK_DETECTOR = (torch.nn.modules.transformer, "_detect_is_causal_mask")

BOOL_AS_INT = torch.fx.experimental.symbolic_shapes.cast_symbool_to_symint_guardless

MODULE_CONVERTER = (torch.nn.Module, "_apply")
"""What `to`, `float`, `cuda` and their like call."""


def untrack_inputs(env: Any) -> None:
    """Ends a trace. Its inputs refer to it through C++, a cycle that Python could not collect."""
    env.tracked_fakes = None


def skip_fake_cache(tensor: Any) -> None:
    """Stops caching ops in this input's trace, which dynamic sizes make up to twice as slow."""
    tensor.fake_mode.cache_enabled = False


@contextlib.contextmanager
def known_item(traced: Any, value: torch.Tensor) -> Iterator[None]:
    """Lets PyTorch's own code read a traced tensor's one value, as it does to take it as a size."""
    with for_real():
        if value.numel() == 1 and not value.is_complex():
            traced.item_memo = value.item()
    try:
        yield
    finally:
        traced.item_memo = None


def attribute_reader() -> Callable[[torch.fx.Node], Any]:
    """A function that gives what a `get_attr` node of the running trace stands for."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    return lambda node: functools.reduce(getattr, str(node.target).split("."), tracer.root)


def traced_graph() -> torch.fx.Graph:
    """That of the running trace. It cannot be asked for within an op."""
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def node_of(tensor: torch.Tensor) -> torch.fx.Node | None:
    """The node of the running trace that stands for the tensor."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    slot = tracer.tensor_tracker.get(tensor)
    return slot and slot.proxy.node  # type: ignore[no-any-return]


def on_data_dependent_error(record: Callable[[Exception], None]) -> None:
    """Shows `record` each error that the running trace makes for want of a tensor's values."""
    env: Any = shape_env()
    make = env._make_data_dependent_error

    def make_and_record(*args: Any, **kwargs: Any) -> Any:
        record(error := make(*args, **kwargs))
        return error

    env._make_data_dependent_error = make_and_record


def assert_in_graph(condition: sympy.Basic) -> None:
    """Makes the running trace take the condition for granted, and its graph check it."""
    shape_env().guard_or_defer_runtime_assert(condition, "the model's own check")


def is_vmap_call(node: torch.fx.Node) -> bool:
    """Whether it is a step of `torch.vmap`, which only a second trace turns into plain ops."""
    return getattr(node.target, "__module__", "") == "torch._functorch.predispatch"


def is_fake(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, fake_tensor.FakeTensor)


def is_untraceable(error: Exception) -> bool:
    """Whether an op failed only because its tensors are fake."""
    return isinstance(
        error,
        fake_tensor.DataDependentOutputException
        | fake_tensor.DynamicOutputShapeException
        | fake_tensor.UnsupportedOperatorException
        | fake_tensor.UnsupportedFakeTensorException,
    )


_set_cudnn_flags = torch.backends.cudnn.set_flags


def _set_cudnn_enabled(*flags: Any, **named: Any) -> Any:
    """`cudnn.set_flags`, which reads a TF32 flag that raises once `fp32_precision` has been set."""
    if len(flags) != 1 or named:
        return _set_cudnn_flags(*flags, **named)  # type: ignore[no-untyped-call]
    before = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(flags[0])
    return (before,)


class _SympyForSizes:
    """SymPy as PyTorch's division of sizes sees it, with a `simplify` that skips function calls.

    Each nested division would simplify its own operands again, which takes minutes for the sizes
    of a rescaled image or of a padded length.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(sympy, name)

    @staticmethod
    def simplify(expr: Any) -> Any:
        calls = sorted(expr.atoms(sympy.Function, size_functions.MinMaxBase), key=str)
        names = {each: sympy.Dummy(integer=each.is_integer) for each in calls}
        return sympy.simplify(expr.xreplace(names)).xreplace({v: k for k, v in names.items()})


export_repairs = Switch(
    attribute(torch.backends.cudnn, "set_flags", _set_cudnn_enabled),
    attribute(size_functions, "sympy", _SympyForSizes()),
    # Custom ops written as torchvision's NMS is would assert that they give at least 2 results.
    attribute(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size),
).held
"""Repairs what would make `torch.export` fail, or assume too much."""


def higher_order_op(name: str, record: Callable[..., Any]) -> Any:
    """An op for retracing alone: `record` is called with its blocks made functional."""

    class Op(HigherOrderOperator):
        def __call__(self, *arguments: Any) -> Any:
            return super().__call__(*arguments)  # type: ignore[no-untyped-call]

    def functionalize(context: Any, *arguments: Any) -> Any:
        def functional(argument: Any) -> Any:
            if not isinstance(argument, GraphModule):
                return context.unwrap_tensors(argument)
            block = context.functionalize(_maybe_run_with_interpreter(argument))
            block.meta = argument.meta
            return block

        unwrapped = [functional(argument) for argument in arguments]
        with context.redispatch_to_next():
            return context.wrap_tensors(op(*unwrapped))

    def trace(mode: Any, *arguments: Any) -> Any:
        with mode:
            return record(*arguments)

    def infer(mode: Any, *arguments: Any) -> Any:
        results = []
        values = [leaf for leaf in pytree.tree_leaves(arguments) if not callable(leaf)]
        with mode:
            make_fx(lambda *_: results.extend(record(*arguments)))(*values)
        return tuple(results)

    op: Any = Op(name)  # type: ignore[no-untyped-call]
    op.py_functionalize_impl(functionalize)
    op.py_impl(ProxyTorchDispatchMode)(trace)
    op.py_impl(FakeTensorMode)(infer)
    op.fallthrough(torch.DispatchKey.AutogradCPU)
    op.fallthrough(torch.DispatchKey.AutogradCUDA)
    return torch.fx.node.has_side_effect(op)
