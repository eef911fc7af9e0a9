"""Checks the files that a command is to write, before its work, which may take minutes."""

import importlib.machinery
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from poros_py.errors import PorosError
from poros_py.files import same_file

_PADDLE_SUFFIXES = (".json", ".pdmodel", ".pdiparams")
_OLD_PADDLE_NAMES = ("__model__", "__params__", "params")


def check_outputs(
    outputs: Sequence[Path | None], models: Sequence[str], inputs: Sequence[str] | None = None
) -> None:
    """Refuses an output that cannot be written, or that would replace an input or another output.

    `models` and `inputs` are the command's words: each MODEL, and each `--input`.
    """
    written = [path for path in outputs if path is not None]
    read = [file for word in models for file in _files_of_model(word)]
    read += [Path(text.partition("=")[2].strip()).expanduser() for text in inputs or ()]
    read += [Path(text.strip()).expanduser() for text in inputs or ()]
    for path in written:
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise PorosError(f"{path} cannot be written; name a file in a folder that exists")
        for file in read:
            if same_file(path, file):
                raise PorosError(
                    f"writing {path} would replace the input {file}; the files to read and to "
                    "write must differ, so choose another name"
                )
    for first, second in itertools.combinations(written, 2):
        if same_file(first, second):
            raise PorosError(f"{first} would be written twice; the files to write must differ")


def _files_of_model(word: str) -> Iterator[Path]:
    """The file that a word names, and those that hold the rest of a Paddle model."""
    path = Path(word).expanduser()
    yield path
    if os.path.isdir(path):
        for program in (
            *path.glob("*.pdiparams"),
            *path.glob("*.pdmodel"),
            *path.glob("__model__*"),
        ):
            yield from _files_of_model(str(program)) if program.is_file() else ()
        if len(documents := list(path.glob("*.json"))) == 1:
            yield from documents  # A program without weights.
    elif path.suffix in _PADDLE_SUFFIXES or path.name in _OLD_PADDLE_NAMES:
        yield from map(path.with_suffix, _PADDLE_SUFFIXES)
        yield from map(path.with_name, _OLD_PADDLE_NAMES)
    elif module := word.rpartition(":")[0]:
        yield Path(module).expanduser()
        yield from _files_of_module(module)


def _files_of_module(name: str) -> Iterator[Path]:
    """The module's file and its packages', found without running them."""
    folders = [os.getcwd(), *sys.path]
    for part in name.split("."):
        if (spec := importlib.machinery.PathFinder.find_spec(part, folders)) is None:
            return
        yield Path(spec.origin or "")
        folders = list(spec.submodule_search_locations or ())
