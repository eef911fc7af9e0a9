"""`inspect` and `diff`."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.console import RenderableType

from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import Input
from poros_py.graph.metadata import metadata
from poros_py.graph.torch_private import pytree
from poros_py.inspection import page, tables
from poros_py.inspection.alignment import align, with_faults
from poros_py.inspection.describing import printable, tensor_text, value_text
from poros_py.inspection.divergence.models import Compared, compare_models, of_outputs
from poros_py.inspection.divergence.precisions import PrecisionView
from poros_py.inspection.records import Comparison, Lowering, OutputPair, Row
from poros_py.inspection.subject import DEFAULT_PRECISION, Subject
from poros_py.lowering.precision import HALF_PRECISIONS, resolved
from poros_py.progress import say
from poros_py.reopening import is_saved_model
from poros_py.verification.comparison import errors, mismatches
from poros_py.verification.verifier import TOLERANCES

_PRECISION_OF = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MISSING = object()


class Inspection(Lowering):
    """One model at each level. It prints as a table, and has `to_dict()` and `to_html()`."""

    def to_html(self) -> str:
        return page.of_one(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        return tables.of_one(self)

    def __str__(self) -> str:
        return tables.as_text(self)


class Diff(Comparison):
    """Two models compared. It prints as tables, and has `to_dict()` and `to_html()`."""

    def to_html(self) -> str:
        return page.of_two(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        return tables.of_two(self)

    def __str__(self) -> str:
        return tables.as_text(self)


def inspect(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str = DEFAULT_PRECISION,
    executor: str = "auto",
) -> Inspection:
    """Shows a model's source ops, the ATen ops that they become, and TensorRT's layers for those.

    The arguments are `compile`'s, and the model may also be a file that `save` wrote. The precision
    defaults to such a file's own, or else to "tf32", whose layers are those of float32 less the
    ones that split each matmul in three. A mismatch is reported, never repaired.
    """
    return _inspection(Subject.of(model, inputs, kwargs, precision, executor))


def diff(
    a: Any,
    b: Any = None,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str = DEFAULT_PRECISION,
    executor: str = "auto",
) -> Diff:
    """Compares two models op by op on the same inputs, and finds where their values part.

    `first_divergence` of the result is None if they agree. No engine is built for it; they are
    built when the models' layers are first read or printed.

    Args:
        a: Any model that `compile` takes, or a file that `save` wrote.
        b: Another. Without it, `a` is compared with itself in `precision`.
        inputs: As for `compile`. The default is what either model declares.
        kwargs: Example keyword arguments.
        precision: With two models, only what their layers are shown for. With one, "fp16" or
            "bf16".
        executor: As for `compile`.
    """
    if b is None or isinstance(b, tuple | list | torch.Tensor | Input):
        if b is not None:
            raise PorosError("the second model is missing; to compare one with itself, use inputs=")
        if precision not in HALF_PRECISIONS:
            raise PorosError("give a second model, or the precision fp16 or bf16 to compare with")
        return _of_precisions(Subject.of(a, inputs, kwargs, precision, executor), precision)
    if inputs is None and not kwargs:
        inputs, kwargs = _declared_by(a) or _declared_by(b) or (None, None)
    is_reversed = is_saved_model(b) and not is_saved_model(a)
    first = Subject.of(b if is_reversed else a, inputs, kwargs, precision, executor)
    if is_saved_model(a) or is_reversed:  # A file's shapes are fixed, so it has the say.
        device = _device_of(a if is_reversed else b, (inputs, kwargs))
        samples = [each.to(device) for each in first.trial.inputs]
        inputs, kwargs = first.request.signature.arguments(samples)
    second = Subject.of(a if is_reversed else b, inputs, kwargs, precision, executor)
    return _of_models(second, first) if is_reversed else _of_models(first, second)


def _device_of(model: Any, arguments: Any) -> torch.device:
    """The GPU that the model's weights or the user's examples are on, or else the CPU."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    tensors = [*weights, *filter(torch.is_tensor, pytree.tree_leaves(arguments))]
    return next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))


def _declared_by(model: Any) -> tuple[Any, Any] | None:
    with contextlib.suppress(PorosError):  # One that is at fault raises again, when it is compiled.
        request = CompileInputs.of(model, None, None)
        return request.signature.arguments(request.given) if request.given else None
    return None


def _of_models(a: Subject, b: Subject) -> Diff:
    if not all(map(_are_identical, a.trial.inputs, b.trial.inputs)) or a.inputs != b.inputs:
        raise PorosError(f"A takes {a.inputs} and B {b.inputs}; give inputs that both take")
    outputs = _outputs(a.results(), b.results())
    say("Comparing values")
    splits = a.has_fused_attention != b.has_fused_attention
    with torch.no_grad():
        sides = a.side(splits_attention=splits), b.side(splits_attention=splits)
        compared = compare_models(*sides, [each.difference for each in outputs])
    if (a.trial.is_stateful or b.trial.is_stateful) and not compared.values.divergences:
        later = [each.difference for each in _outputs(a.second_results(), b.second_results())]
        cause = "only a second call differs, so the models keep different state"
        compared.values.divergences.extend(of_outputs(*sides, later, cause))
    return _diff(a, b, outputs, compared)


def _are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    return next(mismatches(a, b, TOLERANCES["exact"]), None) is None


def _of_precisions(half: Subject, precision: str) -> Diff:
    say("Comparing values")
    with torch.no_grad():
        view = PrecisionView(
            half.side(), half.side(half.lowered()), precision, TOLERANCES[precision]
        )
        results = pytree.tree_leaves(half.variant.outputs.fill(view.results))
        outputs = _outputs(half.results(), results, precision)
        compared = view.compared([each.difference for each in outputs])
    return _diff(half.in_precision(DEFAULT_PRECISION), half, outputs, compared)


def _diff(a: Subject, b: Subject, outputs: list[OutputPair], compared: Compared) -> Diff:
    first, second = (functools.cache(functools.partial(_inspection, each)) for each in (a, b))

    def at_fault(subject: Subject) -> set[int]:
        nodes = compared.at_fault.intersection(subject.nodes)
        positions = subject.built.source_ops
        return {positions[key] for x in nodes if (key := metadata(x)["key"]) in positions}

    def rows() -> dict[str, list[Row]]:
        sides = [(first().levels, at_fault(a)), (second().levels, at_fault(b))]
        return with_faults(align(first().levels, second().levels), sides)

    return Diff(first, second, rows, outputs, compared.values)


def _inspection(subject: Subject) -> Inspection:
    source, options, built = subject.request.source, subject.captured.options, subject.built
    return Inspection(
        printable(source.name),
        source.framework,
        subject.inputs,
        resolved(options, subject.captured.overrides[subject.index]).precision or "fp32",
        options.executor,
        built.engines,
        len(subject.captured.variants),
        printable(built.agreement),
        built.levels,
    )


def _outputs(
    ours: Sequence[Any], theirs: Sequence[Any], precision: str = "fp32"
) -> list[OutputPair]:
    pairs = itertools.zip_longest(ours, theirs, fillvalue=_MISSING)
    return [_compare(a, b, precision) for a, b in pairs]


def _compare(a: Any, b: Any, precision: str) -> OutputPair:
    if a is _MISSING or b is _MISSING:
        difference = "lacks this output" if b is _MISSING else "has an output that A lacks"
        return OutputPair(_kind(a), _kind(b), difference, None, None)
    tolerance = TOLERANCES[_PRECISION_OF.get(getattr(a, "dtype", torch.float32), precision)]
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
