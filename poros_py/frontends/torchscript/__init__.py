"""The frontend for TorchScript: scripted, traced, frozen and saved models, and IR text."""

import contextlib
import dataclasses
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from poros_py.errors import PorosError, first_line
from poros_py.frontends.source import DeclaredInput, Source
from poros_py.frontends.torchscript.ir_repairs import unique_names
from poros_py.frontends.torchscript.ir_text import IrText
from poros_py.frontends.torchscript.module import Interpreted
from poros_py.frontends.torchscript.program import Program
from poros_py.frontends.torchscript.reading import read
from poros_py.frontends.torchscript.torch_private import function_from_graph, has_hooks
from poros_py.graph.torch_private import method_of, native_module, optimized_execution

__all__ = ["load_ir", "load_script", "load_script_file"]


def load_script(model: Any, name: str | None = None) -> Source:
    """Makes a source of a `ScriptModule` or a `ScriptFunction`."""
    if not isinstance(model, torch.jit.ScriptModule):
        name = name or model.name
        _inline_as_usual(model)
        return _source(name, read(model.graph, name), model, None)
    name = name or str(model.original_name)
    native = native_module(model)
    forward = method_of(native, "forward")
    if forward is None:
        raise PorosError(f"{name} has no forward method; give it one that calls what is to run")
    if has_hooks(model):
        raise PorosError(f"{name} has forward hooks; call it from another module and script that")
    _inline_as_usual(native)
    source = _source(name, read(forward.graph, name, native), forward, native)
    return dataclasses.replace(source, weights=model.state_dict())


def _inline_as_usual(model: Any) -> None:
    """Has TorchScript prepare its graphs now, which it does once, for every module of a type.

    The oracle runs with optimisation off. If that came first, they would stay without inlining.
    """
    with optimized_execution(True), contextlib.suppress(RuntimeError):
        model.get_debug_state()  # Raises, after the work, if the model has never run.


def load_script_file(path: Path) -> Source:
    fix = "save a scripted or traced model with torch.jit.save"
    if not path.is_file():
        raise PorosError(f"{path} is not a file; {fix}, and give its path")
    if not zipfile.is_zipfile(path):
        raise PorosError(f"{path} is not a TorchScript file, or is cut short; {fix}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = torch.jit.load(path, map_location="cpu")
    except Exception as error:
        cause = first_line(error)[:200]
        raise PorosError(f"{path} cannot be loaded as TorchScript ({cause}); {fix}") from error
    return load_script(model, path.name)


def load_ir(text: str, name: str = "IR text") -> Source:
    parsed = IrText(text, name)
    program = read(parsed.graph, name, locate=parsed.locate)
    results = [value.type() for value in parsed.graph.outputs()]
    graph = parsed.graph.copy()
    if len(results) > 1:
        graph.makeMultiOutputIntoTuple()
    return _source(name, program, function_from_graph(graph), None, results)


def _source(
    name: str, program: Program, function: Any, native: Any, results: list[Any] | None = None
) -> Source:
    """Makes a source of a program and the function that is its oracle.

    `results` are given for IR text, whose types state what its author meant.
    """
    types = results or [value.type() for value in function.graph.outputs()]
    values = list(function.graph.inputs())[native is not None :]
    arguments = list(function.schema.arguments)[native is not None :]
    names = unique_names([each.name for each in arguments], values)
    module = Interpreted(name, program, dict(zip(names, arguments, strict=True)), types, native)
    inputs = tuple(
        _declared(each, value.type(), with_sizes=results is not None)
        for each, value in zip(names, values, strict=True)
    )
    return Source(name, "TorchScript", module, module.as_reference(function), inputs)


def _declared(name: str, script_type: Any, with_sizes: bool) -> DeclaredInput:
    """What a type says of an input. A traced graph notes sizes, which bind nothing."""
    if script_type.kind() != "TensorType":
        return DeclaredInput(name)
    sizes = script_type.varyingSizes()
    shape = None if sizes is None else tuple(size if with_sizes else None for size in sizes)
    return DeclaredInput(name, script_type.dtype(), shape)
