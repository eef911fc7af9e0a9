"""Finds a Paddle model's files and makes a source of them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from poros_py.errors import PorosError
from poros_py.frontends.paddle.interpreter import PaddleModule, refuse_unknown_ops
from poros_py.frontends.paddle.legacy import translate
from poros_py.frontends.paddle.live import is_layer, run_layer, save_layer
from poros_py.frontends.paddle.params import read_weights
from poros_py.frontends.paddle.reader import read_program
from poros_py.frontends.source import DeclaredInput, Source


def is_paddle_model(model: object) -> bool:
    if isinstance(model, Path):
        return model.suffix in (".json", ".pdmodel", ".pdiparams") or model.is_dir()
    return is_layer(model)


def load_paddle(model: object, inputs: Sequence[DeclaredInput] | None = None) -> Source:
    """Loads a model from a path, or from a live layer that will be called with `inputs`."""
    if isinstance(model, str | Path):
        module = _read(_find_program(Path(model)))
        return Source(
            Path(model).stem,
            "Paddle",
            module,
            module,
            module.program.inputs,
            weights=module.weights_by_saved_name(),
        )
    name = type(model).__name__
    with TemporaryDirectory() as scratch:
        saved = Path(scratch, "model.json")
        save_layer(model, inputs, saved)
        module = _read(saved, file=name)
    return Source(
        name,
        "Paddle",
        module,
        partial(run_layer, model),
        module.program.inputs,
        weights=module.weights_by_saved_name(),
    )


def _read(path: Path, file: str | None = None) -> PaddleModule:
    if path.suffix == ".json":
        program = read_program(path, file)
    else:
        with TemporaryDirectory() as scratch:
            program = translate(path, Path(scratch, "model.json"))
    refuse_unknown_ops(program)
    return PaddleModule(program, read_weights(path, program.parameters.values(), program.unused))


def _find_program(path: Path) -> Path:
    if not path.exists():
        raise PorosError(f"{path} does not exist; check the path")
    if path.suffix == ".pdiparams":
        raise PorosError(f"{path} holds only weights; give the .json or .pdmodel beside it")
    if not path.is_dir():
        return path
    # A model's folder often has other JSON in it, such as a config.json.
    documents = sorted(path.glob("*.json"))
    for candidates in (
        [d for d in documents if d.stem == "__model__" or d.with_suffix(".pdiparams").exists()],
        [*sorted(path.glob("*.pdmodel")), *path.glob("__model__")],
        documents,
    ):
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            names = ", ".join(candidate.name for candidate in candidates)
            raise PorosError(f"{path} holds several models ({names}); give the path of one")
    raise PorosError(f"{path} holds no Paddle model; give a folder with a .json or .pdmodel in it")
