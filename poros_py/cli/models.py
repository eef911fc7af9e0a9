"""From the words of a command line to a model and its inputs."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from poros_py.cli.shapes import parse_input, split_name
from poros_py.compiler import Compilation
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.frontends.load import load_source
from poros_py.frontends.source import DeclaredInput, Source
from poros_py.graph.types import dtype_name
from poros_py.network.registry import load_entry_points
from poros_py.options import Options
from poros_py.reopening import is_saved_model, reopened

Arguments = tuple[Any, dict[str, Any]]

_IN_PYTHON = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")

log = logging.getLogger("poros_py")


@dataclass(frozen=True)
class Named:
    """The model that a word names."""

    word: str
    model: Any
    declared: tuple[DeclaredInput, ...] = ()
    examples: Arguments | None = None

    @property
    def declares_its_inputs(self) -> bool:
        shapes = [each.shape for each in self.declared]
        is_file = isinstance(self.model, Source) and self.model.inputs is not None
        return is_file and all(shape is not None and None not in shape for shape in shapes)


def compilation_of(
    word: str,
    inputs: Sequence[str] | None,
    precision: str | None,
    executor: str,
    no_fallback: bool,
    torch_ops: Sequence[str] | None,
    takes_saved: bool = False,
    tolerance: float | None = None,
    accumulate_fp32: bool = False,
    **others: Any,
) -> Compilation:
    """A compilation from the flags that the commands share. `others` are for `Options.of`."""
    load_entry_points()  # They may define the ops that a saved model calls.
    named = find_model(word)
    arguments = arguments_for([named], inputs)
    others |= {
        "precision": precision and str(precision),
        "torch_ops": ",".join(torch_ops or ()).replace(",", " ").split(),
        "executor": str(executor),
        "cache": True,
        # A saved model keeps its own, unless these are given.
        **({"fallback": False} if no_fallback else {}),
        **({"accumulate_fp32": True} if accumulate_fp32 else {}),
        **({} if tolerance is None else {"tolerance": tolerance}),
    }
    if takes_saved and is_saved_model(named.model):
        return reopened(named.model, arguments, **others)
    given = CompileInputs.of(named.model, *arguments)
    return Compilation.of(given, Options.of(given.nearest_gpu, **others), will_verify=True)


def find_model(word: str) -> Named:
    log.debug("Loading %s", word)
    in_python = _IN_PYTHON.fullmatch(word)
    if in_python and not os.path.exists(word):
        return _from_python(word, *in_python.groups())
    if word.endswith(".py"):
        raise PorosError(f"{word} needs the name of the model in it; write {word}:model")
    if is_saved_model(word):
        return Named(word, Path(word), examples=(None, {}))
    source = load_source(Path(word))
    return Named(word, source, source.inputs or (), source.examples)


def arguments_for(models: Sequence[Named], texts: Sequence[str] | None) -> Arguments:
    """The arguments that `--input` gives, or else the first that a model brings."""
    if texts:
        return _parsed(texts, next((each.declared for each in models if each.declared), ()))
    for each in models:
        if each.examples is not None or each.declares_its_inputs:
            return each.examples or (None, {})
    first = next((each for each in models if each.declared), models[0])
    known = ", ".join(map(_describe, first.declared))
    raise PorosError(
        f"{first.word} does not say what shapes it takes{known and f' ({known})'}; "
        "give an --input for each, such as --input 1x3x224x224 or --input 1..8x128:int64"
    )


def _parsed(texts: Sequence[str], declared: Sequence[DeclaredInput]) -> Arguments:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    dtypes = {each.name: each.dtype for each in declared}
    for name, text in map(split_name, texts):
        if name is None:
            dtype = declared[len(args)].dtype if len(args) < len(declared) else None
            args.append(parse_input(text, dtype))
        elif name in kwargs:
            raise PorosError(f"--input {name} is given twice; drop one")
        else:
            kwargs[name] = parse_input(text, dtypes.get(name))
    return tuple(args), kwargs


def _describe(declared: DeclaredInput) -> str:
    if declared.shape is None:
        return declared.name
    sizes = ", ".join("?" if size is None else str(size) for size in declared.shape)
    return f"{declared.name} is {dtype_name(declared.dtype) if declared.dtype else ''}[{sizes}]"


def imported(where: str) -> ModuleType:
    """The module of this name, or of this .py file."""
    try:
        return _import(where)
    except (Exception, SystemExit) as error:  # It is the user's code, which may do anything.
        raise PorosError(
            f"{where} cannot be imported ({type(error).__name__}: {first_line(error)}); "
            "name a .py file or an importable module that runs"
        ) from error


def import_first(modules: Sequence[str] | None) -> None:
    """Runs the modules of `--import`. A file is imported by its name, as another may import it."""
    for where in modules or ():
        file = Path(where).expanduser()
        if where.endswith(".py") and file.stem.isidentifier() and file.is_file():
            sys.path.insert(0, str(file.resolve().parent))
            spec = importlib.util.find_spec(file.stem)
            is_that_file = spec and spec.origin and Path(spec.origin).resolve() == file.resolve()
            where = file.stem if is_that_file else where
        imported(where)


def _from_python(word: str, where: str, name: str) -> Named:
    module = imported(where)
    try:
        model: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise PorosError(f"{where} has no {name}; name a model, or what makes one") from None
    if _makes_a_model(model):
        try:
            model = model()
        except (Exception, SystemExit) as error:
            raise PorosError(
                f"{word}() fails ({type(error).__name__}: {first_line(error)}); "
                "name a model, or a function of no arguments that returns one"
            ) from error
    examples = None
    if isinstance(model, tuple) and len(model) == 2:
        model, inputs = model
        examples = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
    if not callable(model) and not isinstance(model, torch.export.ExportedProgram):
        raise PorosError(f"{word} gives a {type(model).__name__}; give a model, or (model, inputs)")
    if isinstance(model, torch.nn.Module) and getattr(model, "training", False):
        with contextlib.suppress(NotImplementedError):  # An exported module's mode is fixed.
            model.eval()
    return Named(word, model, examples=examples)


def _import(where: str) -> ModuleType:
    """Imports as Python would, with the file's folder or the current one first on the path."""
    if not where.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(where)
    file = Path(where).expanduser().resolve()
    sys.path.insert(0, str(file.parent))
    # Two models to compare may both be in a file called model.py.
    spec = importlib.util.spec_from_file_location(f"poros_model_{len(sys.modules)}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _makes_a_model(value: Any) -> bool:
    """Whether it is a class, or a function that needs no argument and so cannot be the model."""
    if not inspect.isfunction(value) and not isinstance(value, functools.partial):
        return isinstance(value, type)
    parameters = inspect.signature(value).parameters.values()
    return all(
        each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters
    )
