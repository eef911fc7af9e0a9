"""The private PyTorch names that packages share. Each keeps its own in a file of this name."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import _decomp
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._higher_order_ops.utils import reenter_make_fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.jit._fuser import optimized_execution
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy import functions as size_functions
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from poros_py.graph.switches import Setting, Switch, attribute

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "ValueRanges",
    "enable_python_dispatcher",
    "optimized_execution",
    "pytree",
    "size_functions",
]

OP_FRAMES = {
    "proxy_call": proxy_tensor,
    "set_meta": proxy_tensor,
    "_dispatch_impl": FakeTensorMode,
    "_cached_dispatch_impl": FakeTensorMode,
}
"""The functions within which a traced op works out its shapes and strides, and their owners."""
TRACE_FRAME = "trace"
"""The method of `torch.fx.Tracer` within which one whole trace runs."""
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")
"""The attributes in which `nn.RNNBase` lists its own weights."""

assert_scalar = torch.ops.aten._assert_scalar.default
Limits = Mapping[sympy.Symbol, tuple[int, int]]


def schema_of(op: OpOverload) -> Any:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """A number that is equal for tensors that share memory, fake ones included."""
    return int(tensor.untyped_storage()._cdata)


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The op's own definition in terms of other ops, where it has one."""
    return _without_modes(op) if is_kernel(op) and op._can_decompose() else None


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


def expression_as_made(number: Any) -> sympy.Basic:
    """A symbolic number's expression, before what assertions have since taught the environment."""
    return number.node._expr


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)


def forget_shape_envs() -> None:
    """Empties the caches on their methods, which would keep each trace's environment for good."""
    for method in vars(ShapeEnv).values():
        if hasattr(method, "cache_clear"):
            method.cache_clear()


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


def answer_data_questions(answer: Callable[[sympy.Basic], sympy.Basic | None]) -> None:
    """Lets `answer` settle what the running trace cannot for want of values. None declines."""
    env: Any = shape_env()
    evaluate = env.evaluate_expr

    def evaluate_or_ask(expr: sympy.Basic, *args: Any, **kwargs: Any) -> sympy.Basic:
        try:
            return evaluate(expr, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if (value := answer(expr)) is None:
                raise
            return value

    env.evaluate_expr = evaluate_or_ask


def on_traced_node(visit: Callable[[torch.fx.Node], None]) -> None:
    """Calls `visit` on each node that the running trace creates from now on."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    create = tracer.create_node

    def create_and_visit(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node: torch.fx.Node = create(*args, **kwargs)
        visit(node)
        return node

    tracer.create_node = create_and_visit


_KERNELS = [*(("cuda", op) for op in ("all", "conv", "rnn", "matmul")), ("mkldnn", "matmul")]
Precisions = tuple[bool, str, list[str]]
"""The older flags for cuDNN and for matmuls, and the `fp32_precision` of each of `_KERNELS`."""


def _take_precisions() -> Precisions:
    """Changes the newer flags, since the older cannot be read while the two disagree."""
    kernels = [torch._C._get_fp32_precision_getter(*kernel) for kernel in _KERNELS]
    for kernel in _KERNELS:
        torch._C._set_fp32_precision_setter(*kernel, "ieee")
    try:
        cudnn_tf32 = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        cudnn_tf32 = True
    return cudnn_tf32, torch.get_float32_matmul_precision(), kernels


def _set_precisions(precisions: Precisions) -> None:
    cudnn_tf32, matmul, kernels = precisions
    torch._C._set_cudnn_allow_tf32(cudnn_tf32)
    torch.set_float32_matmul_precision(matmul)
    for kernel, precision in zip(_KERNELS, kernels, strict=True):
        torch._C._set_fp32_precision_setter(*kernel, "none")  # What was inherited stays so.
        if torch._C._get_fp32_precision_getter(*kernel) != precision:
            torch._C._set_fp32_precision_setter(*kernel, precision)


true_float32 = Switch(
    Setting(_take_precisions, _set_precisions, (False, "highest", ["ieee"] * len(_KERNELS)))
).held
"""Stops PyTorch's own GPU kernels from using TF32, which cuDNN does by default."""
without_cudnn = Switch(
    Setting(torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled, False),
    Setting(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp, False),
).held


def _silence(name: str) -> Setting:
    return attribute(logging.getLogger(name), "disabled", True)


quiet_fake_failures = Switch(
    _silence("torch._subclasses.fake_tensor"),
    _silence("torch.fx.experimental.symbolic_shapes"),
    _silence("torch.fx.experimental.recording"),
).held
"""Tracing logs each failure with its traceback, and trying sizes is expected to fail."""


class _WithoutTracedTf32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._convolution.default:
            args = (*args[:-1], False)
        return func(*args, **(kwargs or {}))


def without_traced_tf32() -> Any:
    """A mode that turns TF32 off in traced convolutions.

    A TorchScript trace holds the TF32 switch in each convolution, out of reach of the flags.
    """
    mode: Any = _WithoutTracedTf32
    return mode()


def current_stream_handle(device: int) -> int:
    """The current stream's handle, several microseconds quicker than a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


def registered_pytree_types() -> Mapping[Any, Any]:
    return dict(pytree.SUPPORTED_NODES)


def pytree_node_of(value: Any) -> Any:
    """The functions that take the value apart and put it together; None if it is a leaf.

    A class that was registered without keys for its parts, as those of `diffusers` are, gets some.
    """
    node = pytree.SUPPORTED_NODES.get(kind := pytree._get_node_type(value))
    if node is not None and node.flatten_with_keys_fn is None:
        with_keys = functools.partial(_with_positions, node.flatten_fn)
        node = pytree.SUPPORTED_NODES[kind] = node._replace(flatten_with_keys_fn=with_keys)
    return node


def _with_positions(flatten: Callable[[Any], Any], value: Any) -> Any:
    parts, context = flatten(value)
    return [(pytree.SequenceKey(position), part) for position, part in enumerate(parts)], context


def write_count(tensor: torch.Tensor) -> int:
    """A count that goes up with each write in place, but for one through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)


def is_module_state(placeholder: torch.fx.Node) -> bool:
    """Whether an input of a Dynamo graph is a parameter or a buffer."""
    marks = placeholder.meta.get("tensor_dict", {})
    is_parameter = isinstance(placeholder.meta.get("example_value"), torch.nn.Parameter)
    return is_parameter or "_dynamo_static_input_type" in marks


def op_database() -> list[Any]:
    """OpInfo. Importing it takes seconds, and freezes `torch.backends` flags for the process."""
    from torch.testing._internal.common_methods_invocations import op_db

    return list(op_db)


def is_recording() -> bool:
    return get_proxy_mode() is not None


def shape_env() -> ShapeEnv:
    mode = detect_fake_mode()
    assert mode is not None and mode.shape_env is not None
    return mode.shape_env


@contextmanager
def off_the_record() -> Iterator[None]:
    """A scope whose values get no node of the graph."""
    with disable_proxy_modes_tracing():
        yield


@contextmanager
def for_real() -> Iterator[None]:
    """A scope whose ops compute real values, even in the middle of a trace."""
    with off_the_record(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
        yield


def trace_subgraph(function: Callable[..., Any], arguments: Sequence[Any]) -> GraphModule:
    with off_the_record():
        graph: GraphModule = reenter_make_fx(function)(*arguments)
    return graph


def record_call(op: Any, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    """Adds a call of a higher-order op to the graph, with `results` standing for what it gives."""
    mode = get_proxy_mode()
    assert mode is not None
    tracer: Any = mode.tracer
    for graph in (argument for argument in arguments if isinstance(argument, GraphModule)):
        tracer.root.register_module(tracer.get_fresh_qualname(f"{op.name()}_block_"), graph)
    arguments = pytree.tree_map(tracer.unwrap_proxy, arguments)
    proxy = tracer.create_proxy("call_function", op, arguments, {})
    track_tensor_tree(results, proxy, constant=None, tracer=tracer)


def operator_names() -> set[str]:
    return {schema.name for schema in torch._C._jit_get_all_schemas()}


def is_kernel(op: Any) -> bool:
    """Whether the op is the dispatcher's, and not one that only TorchScript has."""
    return op is not None and torch._C._dispatch_has_kernel(op.name())


def native_module(module: torch.jit.ScriptModule) -> Any:
    return module._c


def method_of(native: Any, name: str) -> Any:
    return native._get_method(name) if native._has_method(name) else None


def is_traced() -> bool:
    """Whether this thread is in `torch.jit.trace`, or computes on fake tensors as export does."""
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake_mode is not None or torch._C._get_tracing_state() is not None
