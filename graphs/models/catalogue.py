"""The models of the sweep, by names such as `timm/resnet`, and their construction."""

import functools
import hashlib
import importlib.util
from types import ModuleType

import torch

from graphs.models.case import JUDGED, MAX, MIN, OPT, Case, call
from graphs.models.comparing import difference, tensors_in
from graphs.models.weights import calibrate, equalize, randomize
from poros_py.errors import first_line

LIBRARIES = ("transformers", "timm", "torchvision", "torchaudio")


class NotConstructed(Exception):
    """The sweep cannot make a small model of the architecture that runs in eager."""


def library(name: str) -> ModuleType:
    """The module with `names()`, and `cases(name)`: functions that each make a candidate."""
    return importlib.import_module(f"graphs.models.{name}_models")


def installed() -> list[str]:
    return [each for each in LIBRARIES if importlib.util.find_spec(each)]


def all_names() -> list[str]:
    """In a fixed, shuffled order, so that any part of a run is a fair sample."""
    names = [f"{each}/{name}" for each in installed() for name in library(each).names()]
    return sorted(names, key=position)


def position(name: str) -> int:
    """A number that is the same on every machine, whatever other models its libraries have."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def shard(names: list[str], index: int, count: int) -> list[str]:
    """Part `index` of `count`, from 1."""
    return [name for name in names if position(name) % count == index - 1]


def construct(name: str) -> Case:
    """The first candidate that runs at every size, with results that tell right from wrong."""
    source, _, model = name.partition("/")
    errors = []
    for make in library(source).cases(model):
        torch.manual_seed(0)
        try:
            case = make()
            randomize(case.model.eval())
            calibrate(case.model, run := functools.partial(call, case.model, case.at(MAX)))
            if not _depends_on_inputs(case):
                equalize(case.model, run)
            _check(case)
            return case
        except Exception as error:
            errors.append(error)
    raise NotConstructed(f"{type(errors[0]).__name__}: {first_line(errors[0])}") from errors[0]


def _check(case: Case) -> None:
    for size in (MIN, MAX, *JUDGED):
        if any(x.isnan().any() for x in tensors_in(call(case.model, case.at(size))).values()):
            raise ValueError("its results have NaN")
    arguments = case.at(OPT)
    if difference(call(case.model, arguments), call(case.model, arguments)):
        raise ValueError("its results are random")
    if not _depends_on_inputs(case):
        raise ValueError("its results hardly depend on its inputs")


def _depends_on_inputs(case: Case) -> bool:
    first, second = (call(case.model, case.at(OPT)) for _ in range(2))
    return bool(difference(first, second, tolerance=2e-2))
