"""`inspect` and `diff`."""

import contextlib
import io
import itertools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from rich.console import Console, RenderableType

from poros_py.compiler import Compilation
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.guards import all_hold
from poros_py.graph.symbols import corner
from poros_py.graph.torch_private import pytree
from poros_py.inspection import page, tables
from poros_py.inspection.alignment import align
from poros_py.inspection.describing import printable, tensor_text, value_text
from poros_py.inspection.reading import read_levels
from poros_py.inspection.records import Comparison, Lowering, OutputPair
from poros_py.options import Options
from poros_py.verification.comparison import errors, mismatches
from poros_py.verification.samples import describe
from poros_py.verification.trial import Trial
from poros_py.verification.verifier import TOLERANCES, coarsest_precision

_PRECISION_OF = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MISSING = object()

log = logging.getLogger("poros_py")


class Inspection(Lowering):
    """Prints as a table. `to_dict()` gives it as data, and `to_html()` as a page."""

    def to_html(self) -> str:
        return page.of_one(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        return tables.of_one(self)

    def __str__(self) -> str:
        return _as_text(self)


class Diff(Comparison):
    """Prints as tables. `to_dict()` gives it as data, and `to_html()` as a page."""

    def to_html(self) -> str:
        return page.of_two(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        return tables.of_two(self)

    def __str__(self) -> str:
        return _as_text(self)


def inspect(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str = "tf32",
    executor: str = "auto",
) -> Inspection:
    """Shows a model's source ops, the ATen ops that they become, and TensorRT's layers for those.

    The arguments are `compile`'s. The precision defaults to "tf32", whose layers are those of
    float32 less the ones that split each matmul in three. A mismatch is reported, never repaired.
    """
    return _examine(CompileInputs.of(model, inputs, kwargs), precision, executor)[0]


def diff(
    a: Any,
    b: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str = "tf32",
    executor: str = "auto",
) -> Diff:
    """Inspects two models side by side, and compares their results on the same inputs.

    The results are the source models' own, so the precision affects only the layers that are shown.
    Without `inputs`, those that either model declares serve for both.
    """
    if inputs is None and not kwargs:
        inputs, kwargs = _declared_by(a) or _declared_by(b) or (None, None)
    requests = [CompileInputs.of(model, inputs, kwargs) for model in (a, b)]
    (first, ours), (second, theirs) = (_examine(each, precision, executor) for each in requests)
    outputs = itertools.starmap(_compare, itertools.zip_longest(ours, theirs, fillvalue=_MISSING))
    return Diff(first, second, align(first.levels, second.levels), list(outputs))


def _declared_by(model: Any) -> tuple[Any, Any] | None:
    with contextlib.suppress(PorosError):  # One that is at fault raises again, when it is compiled.
        request = CompileInputs.of(model, None, None)
        return request.signature.arguments(request.given) if request.given else None
    return None


def _examine(request: CompileInputs, precision: str, executor: str) -> tuple[Inspection, list[Any]]:
    """Also gives the source's results at the opt sizes, which two requests' samples share."""
    options = Options.of(
        request.nearest_gpu, precision=precision, executor=executor, keep_simulations=True
    )
    compilation = Compilation.of(request, options)
    sizes, variants = corner(request.signature.ranges, "opt"), compilation.captured.variants
    index = next((i for i, each in enumerate(variants) if all_hold(each.guards, sizes)), 0)
    log.debug("Running %s", request.source.name)
    trial = Trial(request, variants[index], sizes)
    executable = compilation.executables[index]
    inspection = Inspection(
        printable(request.source.name),
        request.source.framework,
        describe(trial.inputs),
        precision or "fp32",
        options.executor,
        len(executable.engines),
        len(variants),
        printable(_agreement(compilation, index, trial)),
        read_levels(variants[index].graph, executable, request.signature),
    )
    writes = isinstance(trial.expected, dict) and "inputs afterwards" in trial.expected
    return inspection, pytree.tree_leaves(trial.expected["result"] if writes else trial.expected)


def _agreement(compilation: Compilation, index: int, trial: Trial) -> str:
    where = "On the GPU" if compilation.options.executor == "gpu" else "Simulated"
    if trial.is_random:
        return "It draws random numbers, so its results vary from call to call"
    try:
        actual = trial.actual(compilation.executables[index], compilation.states.values())
    except (PorosError, RuntimeError, IndexError) as error:
        return f"{where}, it fails: {error}"
    tolerance = TOLERANCES[coarsest_precision(compilation.captured, index)]
    if mismatch := next(mismatches(actual, trial.expected, tolerance), None):
        return f"{where}, it differs from its source: {mismatch}"
    largest = errors(actual, trial.expected)[0]
    return f"{where}, it matches its source, with a largest error of {largest:.1e}"


def _compare(a: Any, b: Any) -> OutputPair:
    if a is _MISSING or b is _MISSING:
        difference = "lacks this output" if b is _MISSING else "has an output that A lacks"
        return OutputPair(_kind(a), _kind(b), difference, None, None)
    tolerance = TOLERANCES[_PRECISION_OF.get(getattr(a, "dtype", torch.float32), "fp32")]
    mismatch = next(mismatches(b, a, tolerance), None)
    measured: tuple[float | None, float | None] = None, None
    if (
        all(isinstance(x, torch.Tensor) and not x.is_complex() for x in (a, b))
        and a.shape == b.shape
    ):
        measured = errors(b.double(), a.double())
    return OutputPair(_kind(a), _kind(b), mismatch and mismatch.removeprefix("output "), *measured)


def _kind(result: Any) -> str:
    if isinstance(result, torch.Tensor):
        return tensor_text(result.dtype, result.shape)
    return "" if result is _MISSING else value_text(result)


def _as_text(result: Inspection | Diff) -> str:
    text = io.StringIO()
    Console(file=text, width=160, force_jupyter=False, color_system=None).print(result)
    return text.getvalue().rstrip()
