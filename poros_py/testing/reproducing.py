"""Writes the folder that reproduces a failed check."""

import dataclasses
import hashlib
import inspect
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from poros_py.builder.reproducer import write_reproducer
from poros_py.capture.capturing import capture_model
from poros_py.compiler import Compilation
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import example_of
from poros_py.graph.torch_private import pytree
from poros_py.network.provenance import name_of
from poros_py.network.registry import users_converters
from poros_py.observations import Observation
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.saving.document import Saved, write_model
from poros_py.testing.failures import CheckFailed
from poros_py.testing.properties import properties_of
from poros_py.testing.stubs import op_source

_OWN_FILES = ("README.txt", "model.poros", "reproduce.py", "tensors.pt", "tensorrt_repro_*.py")


def leave_folder(error: BaseException, root: Path, project: Path, test: str) -> str | None:
    """Writes the test's folder under `root` if the error is a failed check, and says so."""
    failure: BaseException | None = error
    while failure is not None and not isinstance(failure, CheckFailed):
        failure = failure.__cause__ or failure.__context__
    if failure is None or failure.reproducer is None:
        return None
    # The digest tells apart the tests whose names differ only in what a file's name cannot hold.
    name = re.sub(r"[^A-Za-z0-9_]+", "-", test.partition("::")[2] or test).strip("-")[:80]
    folder = root / f"{name}-{hashlib.sha256(test.encode()).hexdigest()[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in (path for pattern in _OWN_FILES for path in folder.glob(pattern)):
            stale.unlink()
        (folder / ".gitignore").write_text("*\n")
        with (folder / "README.txt").open("w", encoding="utf-8", errors="replace") as readme:
            print(f"pytest {shlex.quote(test)}\n\n{failure}\n", file=readme)
            print(*failure.reproducer(folder, project), sep="\n", file=readme)
    except Exception as trouble:  # It must not take the place of the test's own failure.
        return f"{folder} is incomplete: {type(trouble).__name__}: {first_line(trouble)}"
    return f"What reproduces this is in {folder}"


@dataclass
class Evidence:
    """What a check had when it failed. It is a `Reproducer`."""

    given: CompileInputs
    options: Options
    converters: Sequence[Callable[..., Any]]
    limits: Mapping[str, float | None]
    """The tolerances, as they were given."""
    compilation: Compilation | None = None
    tensors: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    has_other_oracle: bool = False
    """Whether it failed against `expected=`, which a saved graph knows nothing of."""

    def __call__(self, folder: Path, project: Path) -> list[str]:
        where = properties_of([Observation(str(self.options.device))])
        notes = [f"{name.removeprefix('poros_')}: {value}" for name, value in where.items()]
        notes += [f"torch: {torch.__version__}", f"python: {platform.python_version()}", ""]
        tensors = {"examples": list(map(example_of, self.given.given)), **self.tensors}
        torch.save({k: _on_host(each) for k, each in tensors.items()}, folder / "tensors.pt")
        notes.append(f"tensors.pt has lists of tensors: {', '.join(tensors)}.")
        try:
            notes += self._write_model(folder, project)
        except PorosError as error:
            (folder / "model.poros").unlink(missing_ok=True)
            notes.append(f"The model could not be saved: {first_line(error)}")
        executables = self.compilation.executables if self.compilation else []
        for network in (engine.network for each in executables for engine in each.engines):
            if network and (script := write_reproducer(folder, network, "a failed check")):
                notes.append(f"{script.name} builds a network with TensorRT alone.")
        return notes

    def _write_model(self, folder: Path, project: Path) -> list[str]:
        known = self.compilation and self.compilation.captured
        captured = known or capture_model(self.given, self.options)
        captured = dataclasses.replace(captured, overrides=[Overrides() for _ in captured.variants])
        with (folder / "model.poros").open("wb") as file:
            write_model(file, Saved(captured, {}, {}, {}))
        notes = ["model.poros is the captured graph, with its weights."]
        if self.has_other_oracle:
            return notes
        targets = {node.target for nodes in captured.nodes for node in nodes}
        script, missing = _script(self, targets, project)
        (folder / "reproduce.py").write_text(script, encoding="utf-8")
        if missing:
            return [*notes, f"reproduce.py cannot import {missing}, so run the test instead."]
        return [*notes, "reproduce.py checks it again. Run it from the project's root."]


def _on_host(tree: Any) -> list[Any]:
    leaves = pytree.tree_leaves(tree)
    return [x.detach().to("cpu", copy=True) if torch.is_tensor(x) else _plain(x) for x in leaves]


def _plain(value: Any) -> Any:
    """The value in a form that `torch.load` reads without running code."""
    if hasattr(value, "__array__"):
        return torch.tensor(value)
    return value if isinstance(value, int | float | None) else repr(value)


def _script(evidence: Evidence, targets: set[Any], project: Path) -> tuple[str, str]:
    """The source of reproduce.py, and the converters of the graph's ops that it cannot import."""
    registered = users_converters()
    paths, sources, missing = ["."], {}, []
    for function in dict.fromkeys([*evidence.converters, *registered.values()]):
        if home := _home_of(function, project):
            paths += filter(None, home[:1])
            sources[function] = f"import_module({home[1]!r}).{function.__qualname__}"
        elif function in (*evidence.converters, *map(registered.get, targets)):
            missing.append(name_of(function))
    lines = [
        f"poros.converter({op_source(op)})({sources[function]})"
        for op, function in registered.items()
        if function in sources
    ]
    settings = {name: value for name, value in evidence.limits.items() if value is not None}
    named = [sources[each] for each in evidence.converters if each in sources]
    arguments = [
        'HERE / "model.poros"',
        'torch.load(HERE / "tensors.pt")["examples"]',
        *([f"converters=[{', '.join(named)}]"] if named else []),
        *(f'{name}=float("{float(value)}")' for name, value in settings.items()),
    ]
    listed = ", ".join(dict.fromkeys(missing))
    refusal = f"{listed} is not at the top level of a module; run the test, as README.txt says"
    return _SCRIPT.format(
        paths=list(dict.fromkeys(paths)),
        converters=f"sys.exit({refusal!r})" if missing else "\n".join(lines),
        arguments="".join(f"    {each},\n" for each in arguments),
    ), listed


def _home_of(function: Callable[..., Any], project: Path) -> tuple[str | None, str] | None:
    """The folder to put on the path, if it is in the project, and the module to import."""
    name = getattr(function, "__qualname__", "")
    if not inspect.isfunction(function) or not all(map(str.isidentifier, name.split("."))):
        return None
    file = Path(inspect.getfile(inspect.unwrap(function))).resolve()
    if not file.is_file():
        return None
    is_installed = file.is_relative_to(Path(sys.prefix).resolve())
    if is_installed or not file.is_relative_to(project.resolve()):
        return None, function.__module__
    top = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    module = ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")
    return os.path.relpath(top, project.resolve()), module


_SCRIPT = '''\
"""Checks the saved graph with the converters as they are now. Run it from the project's root."""

import sys
from importlib import import_module
from pathlib import Path

import torch

import poros_py as poros

HERE = Path(__file__).parent
sys.path[:0] = {paths!r}

{converters}

poros.testing.check(
{arguments})
print("The check passes.")
'''
