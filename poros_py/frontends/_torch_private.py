"""The private PyTorch names that control flow and the TorchScript frontend need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._higher_order_ops.utils import _maybe_run_with_interpreter, reenter_make_fx
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import (
    ProxyTorchDispatchMode,
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.jit._fuser import optimized_execution
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.value_ranges import ValueRanges

__all__ = ["ValueRanges", "optimized_execution"]

Schema = torch.FunctionSchema
assert_scalar = torch.ops.aten._assert_scalar.default


def is_recording() -> bool:
    return get_proxy_mode() is not None


def shape_env() -> ShapeEnv:
    mode = detect_fake_mode()
    assert mode is not None and mode.shape_env is not None
    return mode.shape_env


@contextmanager
def off_the_record() -> Iterator[None]:
    """Values made in here get no node of the graph."""
    with disable_proxy_modes_tracing():
        yield


@contextmanager
def for_real() -> Iterator[None]:
    """Ops in here compute real values, even in the middle of a trace."""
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
    proxy = tracer.create_proxy("call_function", op, tree_map(tracer.unwrap_proxy, arguments), {})
    track_tensor_tree(results, proxy, constant=None, tracer=tracer)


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
        values = [leaf for leaf in tree_leaves(arguments) if not callable(leaf)]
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


def parse_ir(text: str) -> torch.Graph:
    return torch._C.parse_ir(text, parse_tensor_constants=False)


def parse_schema(text: str) -> Schema:
    return torch._C.parse_schema(text)


def schemas_named(name: str) -> list[Schema]:
    return torch._C._jit_get_schemas_for_operator(name)


def operator_names() -> set[str]:
    return {schema.name for schema in torch._C._jit_get_all_schemas()}


def is_kernel(op: Any) -> bool:
    """Whether the op is the dispatcher's, and not one that only TorchScript has."""
    return op is not None and torch._C._dispatch_has_kernel(op.name())


def function_from_graph(graph: torch.Graph) -> Any:
    return torch._C._create_function_from_graph("forward", graph)


def inline_calls(graph: torch.Graph) -> None:
    torch._C._jit_pass_inline(graph)


def native_module(module: torch.jit.ScriptModule) -> Any:
    return module._c


def is_native_module(value: object) -> bool:
    return isinstance(value, torch._C.ScriptModule)


def method_of(native: Any, name: str) -> Any:
    return native._get_method(name) if native._has_method(name) else None


def is_written_in_cpp(script_object: Any) -> bool:
    return "torch.classes" in script_object._type().qualified_name()


def children_of(native: Any) -> list[tuple[str, Any]]:
    return list(torch._C.ModuleDict(native).items())


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
