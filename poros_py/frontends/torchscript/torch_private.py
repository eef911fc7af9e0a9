"""TorchScript's private names, which only this package uses."""

from typing import Any

import torch

Schema = torch.FunctionSchema


def parse_ir(text: str) -> torch.Graph:
    return torch._C.parse_ir(text, parse_tensor_constants=False)


def parse_schema(text: str) -> Schema:
    return torch._C.parse_schema(text)


def schemas_named(name: str) -> list[Schema]:
    return torch._C._jit_get_schemas_for_operator(name)


def function_from_graph(graph: torch.Graph) -> Any:
    return torch._C._create_function_from_graph("forward", graph)


def inline_calls(graph: torch.Graph) -> None:
    torch._C._jit_pass_inline(graph)


def is_native_module(value: object) -> bool:
    return isinstance(value, torch._C.ScriptModule)


def is_written_in_cpp(script_object: Any) -> bool:
    return "torch.classes" in script_object._type().qualified_name()


def children_of(native: Any) -> list[tuple[str, Any]]:
    return list(torch._C.ModuleDict(native).items())


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
