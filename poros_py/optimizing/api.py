"""`poros.optimize`."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from poros_py import api, progress
from poros_py.errors import PorosError
from poros_py.optimizing.copying import copy_of, modules_of
from poros_py.optimizing.fingerprint import first_difference
from poros_py.optimizing.optimized import Optimized, identity_of
from poros_py.optimizing.ranges import check_ranges
from poros_py.optimizing.search import Search
from poros_py.runtime.heap import trim_heap

Model = TypeVar("Model")

_OF_ONE_SIGNATURE = {"model", "inputs", "kwargs", "shapes"}

log = logging.getLogger("poros_py")


def optimize(
    model: Model,
    run: Callable[[Model], Any],
    *,
    ranges: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Gives a copy of the model in which the largest parts that can be compiled run as engines.

    The copy is of the model's own class, and has `poros.report` and `poros.save`. A call that no
    engine serves runs in PyTorch. The model itself is left unchanged.

    Args:
        model: An `nn.Module`, or an object that holds modules, such as a diffusion pipeline.
        run: Uses the model that it is given on real inputs, and returns what is to be compared
            with the original. It is called several times.
        ranges: `(min, max)` for "batch", "length" or "cache", and a `poros.Input` for any argument,
            by its name. The default is the sizes that `run` shows, with room to spare.
        **options: Those of `poros.compile`, such as `precision`, for each part. There is no
            `shapes`, and `ladder` is off unless it is given.
    """
    if not callable(run) or isinstance(run, torch.nn.Module):
        raise PorosError(
            f"run is a {type(run).__name__}; give a function that uses the model, "
            "as in lambda m: m(x)"
        )
    options.setdefault("ladder", False)  # Most of a range with room to spare is never used.
    _check_options(options)
    fast: Model = copy_of(model)
    modules = modules_of(fast)
    check_ranges(ranges := {} if ranges is None else ranges, modules)
    identity = identity_of(fast)
    search = Search(fast, modules, run, ranges, options)
    with progress.shown():
        routers = search.routers()
    if difference := first_difference(identity_of(fast), identity):
        raise PorosError(f"run changes the model ({difference}); do that before poros.optimize")
    Optimized(fast, routers, search.in_pytorch, search.verdict, search.seconds)
    if not routers:
        log.warning("poros_py: no part runs in an engine; the copy's poros.report says why")
    del search
    trim_heap()
    return fast


def _check_options(options: Mapping[str, Any]) -> None:
    """A bad option must be an error, and not every part's reason to stay in PyTorch."""
    known = inspect.signature(api.compile).parameters.keys() - _OF_ONE_SIGNATURE
    if unknown := sorted(options.keys() - known):
        raise PorosError(f"optimize has no option {unknown[0]}; it has ranges, and {sorted(known)}")
    api.compile(torch.nn.Identity(), (torch.zeros(1),), **options)
