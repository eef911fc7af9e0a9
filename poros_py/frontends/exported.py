"""The frontend for programs that `torch.export` has already captured."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node

from poros_py.errors import PorosError, first_line
from poros_py.frontends.source import DeclaredInput, Source
from poros_py.graph.origin import UNKNOWN, coming_from, recorded_location
from poros_py.graph.torch_private import pytree


def load_exported(program: ExportedProgram, name: str = "ExportedProgram") -> Source:
    module = program.module()
    assert isinstance(module, GraphModule)
    return Source(
        name,
        "torch.export",
        _Replay(module),
        module,
        _declared(program),
        program.example_inputs,
        module.state_dict(),
    )


def load_exported_file(path: Path) -> Source:
    fix = "save it with torch.export.save"
    if not zipfile.is_zipfile(path):
        raise PorosError(f"{path} is not an exported program; {fix}")
    try:
        program = torch.export.load(path)
    except Exception as error:
        raise PorosError(f"{path} cannot be loaded ({first_line(error)}); {fix}") from error
    return load_exported(program, path.name)


def _declared(program: ExportedProgram) -> tuple[DeclaredInput, ...] | None:
    """The inputs, if each is a plain tensor."""
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    names = program.graph_signature.user_inputs
    args, kwargs = program.call_spec.in_spec.unflatten([values.get(str(name)) for name in names])
    tensors = [*args, *kwargs.values()]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        return None
    return tuple(
        DeclaredInput(
            str(name), tensor.dtype, tuple(n if isinstance(n, int) else None for n in tensor.shape)
        )
        for name, tensor in zip(names, tensors, strict=True)
    )


class _Replay(torch.nn.Module):
    """Runs the graph node by node, so that each keeps its line. Its guards are nodes as well."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self.program = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        spec: Any = self.program._in_spec
        positional, keywords = spec.unflatten([None] * spec.num_leaves)
        if not kwargs:
            args, kwargs = args[: len(positional)], dict(zip(keywords, args[len(positional) :]))  # noqa: B905
        leaves = spec.flatten_up_to((args, kwargs))
        results = _Marking(self.program).run(*leaves, enable_io_processing=False)
        return pytree.tree_unflatten(results, self.program._out_spec)  # type: ignore[arg-type]


class _Marking(Interpreter):
    def run_node(self, node: Node) -> Any:
        location = recorded_location(node)
        if location == UNKNOWN:
            location = "the dynamic_shapes that the program was exported with"
        with coming_from(str(node.target), location, node.name):
            return super().run_node(node)
