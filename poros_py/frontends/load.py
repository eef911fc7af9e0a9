"""Picks the frontend for a model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.frontends import torchscript
from poros_py.frontends.exported import load_exported, load_exported_file
from poros_py.frontends.file_kinds import Kind, kind_of
from poros_py.frontends.paddle import is_paddle_model, load_paddle
from poros_py.frontends.source import DeclaredInput, Source
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import pytree

_KINDS = ".pt (TorchScript), .pt2 (torch.export), .ir (IR text), or a Paddle model"
_SAVED = "which is what torch.save writes"
_NO_MODEL = (
    "it holds weights but no model; load it into its nn.Module with load_state_dict, and compile "
    "that (on the command line, as file.py:name)"
)


def load_source(model: Any, arguments: Any = ()) -> Source:
    """Makes a source of any kind of model.

    `arguments` are the example ones, which a live Paddle layer needs in order to be saved.
    """
    if isinstance(model, Source):
        return model
    is_text = isinstance(model, str) and ("graph(" in model.replace(" ", "") or "\n" in model)
    if is_text and not os.path.exists(model):
        return torchscript.load_ir(model)
    if isinstance(model, str | os.PathLike):
        return _load_file(Path(model).expanduser())
    if isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return torchscript.load_script(model)
    if isinstance(model, torch.export.ExportedProgram):
        return load_exported(model)
    if is_paddle_model(model):
        return load_paddle(model, _declared(arguments))
    if isinstance(model, torch.nn.Module):
        return Source(type(model).__name__, "PyTorch", model, model, weights=model.state_dict())
    if callable(model) and not isinstance(model, type):
        return Source(getattr(model, "__name__", "function"), "PyTorch", _Function(model), model)
    if isinstance(model, Mapping) and any(map(torch.is_tensor, pytree.tree_leaves(model))):
        raise PorosError(f"the model is a state dict or a checkpoint: {_NO_MODEL}")
    raise PorosError(
        f"cannot compile a {type(model).__name__}; give an nn.Module, a function, "
        f"an ExportedProgram, TorchScript, or the path of a {_KINDS}; for an object that "
        "holds modules, such as a pipeline, use poros.optimize(model, run)"
    )


def parameter_names(source: Source) -> list[str]:
    """The names of the arguments that the model takes by position."""
    if source.inputs is not None:
        return [declared.name for declared in source.inputs]
    return [each.name for each in _parameters(source) if each.kind <= each.POSITIONAL_OR_KEYWORD]


def defaults_of(source: Source) -> dict[str, Any]:
    """The model's own value for each argument that may be left out."""
    optional = (each for each in _parameters(source) if each.default is not each.empty)
    return {each.name: each.default for each in optional}


def _parameters(source: Source) -> list[inspect.Parameter]:
    model = source.traceable
    try:
        signature = inspect.signature(model.call if isinstance(model, _Function) else model.forward)
    except ValueError:
        return []  # A builtin, such as torch.add.
    return list(signature.parameters.values())


def _load_file(path: Path) -> Source:
    if not os.path.exists(path):
        raise PorosError(f"{path} does not exist; give the path of a {_KINDS}")
    if is_paddle_model(path):
        return load_paddle(path)
    try:
        kind = kind_of(path)
    except OSError as error:
        raise PorosError(f"{path} cannot be read ({error.strerror}); check the file") from error
    match kind:
        case Kind.TORCHSCRIPT:
            return torchscript.load_script_file(path)
        case Kind.EXPORTED:
            return load_exported_file(path)
        case Kind.COMPILED:
            raise PorosError(f"{path} is compiled already; open it with poros.load")
        case Kind.STATE_DICT:
            raise PorosError(f"{path} is a state dict or a checkpoint, {_SAVED}: {_NO_MODEL}")
        case Kind.SAFETENSORS:
            raise PorosError(f"{path} is a state dict in safetensors: {_NO_MODEL}")
        case Kind.PICKLE:
            raise PorosError(
                f"{path} is a pickled module or state dict, {_SAVED}, and not TorchScript; "
                "read it with torch.load, and compile the nn.Module"
            )
        case Kind.IR:
            try:
                return torchscript.load_ir(path.read_text(encoding="utf-8-sig"), path.name)
            except UnicodeDecodeError as error:
                raise PorosError(f"{path} cannot be read ({error}); save it as UTF-8") from error
    raise PorosError(f"{path} is of no kind that can be compiled; give a {_KINDS}")


def _declared(arguments: Any) -> Sequence[DeclaredInput]:
    declared: list[DeclaredInput] = []
    for leaf in pytree.tree_leaves(arguments):
        name = f"input{len(declared)}"
        if isinstance(leaf, torch.Tensor):
            declared.append(DeclaredInput(name, leaf.dtype, tuple(leaf.shape)))
        elif isinstance(leaf, Input):
            ends = zip(leaf.min, leaf.max, strict=True)
            shape = tuple(low if low == high else None for low, high in ends)
            declared.append(DeclaredInput(name, leaf.dtype, shape))
    return declared


class _Function(torch.nn.Module):
    """Holds a function and the modules that it uses, so that their state is seen as the model's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.call = function
        used = [getattr(function, "__self__", None)]
        if inspect.isfunction(function):
            variables = inspect.getclosurevars(function)
            used += [*variables.nonlocals.values(), *variables.globals.values()]
        self.used = torch.nn.ModuleList(each for each in used if isinstance(each, torch.nn.Module))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)
