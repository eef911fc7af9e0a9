"""Compiles an entry's samples and says how each fared."""

import enum
import json
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from poros_py.compiler import Compilation
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import Input, example_of
from poros_py.graph.torch_private import pytree
from poros_py.graph.types import HALF_DTYPES, dtype_name
from poros_py.network.crashes import strict_converters
from poros_py.observations import observe
from poros_py.options import Options
from poros_py.testing.checking import CheckFailed, beside_the_simulator
from poros_py.testing.opinfo.cases import Case, cases_of, find_entry
from poros_py.verification.blame import worst_error
from poros_py.verification.comparison import Tolerance, mismatches
from poros_py.verification.tolerances import ANY_VALUES
from poros_py.verification.trial import trials_for

SAMPLES_PER_ENGINE = 10

_WIDER = {**dict.fromkeys(HALF_DTYPES, torch.float32), torch.float32: torch.float64}
_RANKING = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")


class Verdict(enum.IntEnum):
    """How a sample fared, from best to worst. An entry's verdict is its worst sample's."""

    NO_SAMPLES = enum.auto()
    CONSTANT = enum.auto()
    """Right with no fallback, and with no engine, as it is computed at compile time."""
    CONVERTS = enum.auto()
    FALLS_BACK = enum.auto()
    REFUSED = enum.auto()
    """A clear error, where PyTorch cannot export the sample or its range cannot be served."""
    RAISES = enum.auto()
    WRONG = enum.auto()

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Outcome:
    entry: str
    dtype: str
    dynamic: bool
    executor: str
    samples: int = 0
    verdict: Verdict = Verdict.NO_SAMPLES
    reasons: list[str] = field(default_factory=list)
    """Of the samples with that verdict."""

    def to_json(self) -> str:
        return json.dumps({**asdict(self), "verdict": str(self.verdict)})


def suite_options() -> Options:
    return Options.of(keep_simulations=True)


def run_entry(entry: Any, dtype: torch.dtype, dynamic: bool, samples: int | None) -> Outcome:
    entry = find_entry(entry) if isinstance(entry, str) else entry
    options = suite_options()
    outcome = Outcome(entry.full_name, dtype_name(dtype), dynamic, options.executor)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = cases_of(entry, dtype, options.device.type, samples)
        cases = [case for case in cases if case.run(case.tensors) is not None]
        if not dtype.is_floating_point and "mod" in entry.name:  # A GPU divides by 0 in silence.
            cases = [c for c in cases if c.run([x.cpu() for x in c.tensors]) is not None]
        outcome.samples = len(cases)
        for verdict, reasons in _verdicts(cases, dynamic, options):
            if verdict > outcome.verdict:
                outcome.verdict, outcome.reasons = verdict, []
            if verdict == outcome.verdict:
                outcome.reasons += [each for each in reasons if each not in outcome.reasons]
    return outcome


def _verdicts(
    cases: Sequence[Case], dynamic: bool, options: Options
) -> Iterator[tuple[Verdict, list[str]]]:
    """Samples share a compilation for speed, and are tried alone if it is not plainly right."""
    size = 1 if dynamic else SAMPLES_PER_ENGINE
    for empty in (False, True):
        alike = [case for case in cases if has_empty_tensor(case) == empty]
        for start in range(0, len(alike), size):
            batch = alike[start : start + size]
            judged = [_judge(batch, dynamic, options)]
            if judged[0][0] > Verdict.FALLS_BACK and len(batch) > 1:
                alone = [_judge([case], dynamic, options) for case in batch]
                wrong_together = judged[0][0] is Verdict.WRONG > max(alone)[0]
                judged = judged if wrong_together else alone
            for verdict, reasons in judged:
                yield (
                    (Verdict.CONSTANT, [])
                    if empty and verdict <= Verdict.FALLS_BACK
                    else (verdict, reasons)
                )


def has_empty_tensor(case: Case) -> bool:
    leaves = pytree.tree_leaves((case.tensors, case.run(case.tensors)))
    return any(isinstance(leaf, torch.Tensor) and not leaf.numel() for leaf in leaves)


def _judge(cases: Sequence[Case], dynamic: bool, options: Options) -> tuple[Verdict, list[str]]:
    def samples(*inputs: Sequence[torch.Tensor]) -> list[Any]:
        return [settled(case, each, case(*each)) for case, each in zip(cases, inputs, strict=True)]

    label = str(cases[0]) if len(cases) == 1 else f"samples {[case.index for case in cases]}"
    inputs = tuple(case.dynamic_input() if dynamic else case.tensors for case in cases)
    try:
        request = CompileInputs.of(samples, inputs, None)
        observe(options.device)
        with strict_converters():
            compilation = Compilation.of(request, options)
        differences = list(_differences(compilation))
    except CheckFailed as error:
        return Verdict.WRONG, [f"{label}: {error}"]
    except Exception as error:
        is_clear = isinstance(error, PorosError) and (
            "cannot be served whole" in str(error)
            or "itself fails on sample inputs" in str(error)
            or not _pytorch_exports(samples, inputs)
        )
        verdict = Verdict.REFUSED if is_clear else Verdict.RAISES
        return verdict, [f"{label}: {type(error).__name__}: {first_line(error)}"]
    if differences:
        return Verdict.WRONG, [f"{label}: {each}" for each in differences]
    if fallbacks := [each for x in compilation.executables for each in x.program.fallbacks]:
        return Verdict.FALLS_BACK, [f"{each.op}: {each.reason}" for each in fallbacks]
    has_engine = any(each.engines for each in compilation.executables)
    return Verdict.CONVERTS if has_engine else Verdict.CONSTANT, []


def _differences(compilation: Compilation) -> Iterator[str]:
    """Verification is off, since it would fix what the suite is there to find."""
    given = compilation.given
    assert given is not None
    for variant, executable in zip(
        compilation.captured.variants, compilation.executables, strict=True
    ):
        for trial in trials_for(given, variant):
            coarsest = max(
                (_tolerance(x) for x in pytree.tree_leaves(trial.expected)),
                key=_width,
                default=Tolerance(),
            )
            with beside_the_simulator(compilation, coarsest):
                actual = trial.actual(executable, ())
            if not trial.is_random:
                observe(compilation.options.device, worst_error(actual, trial.expected))
            if found := list(mismatches(actual, trial.expected, ANY_VALUES)):
                yield from found
            elif not trial.is_random:
                pairs = zip(*map(pytree.tree_leaves, (actual, trial.expected)), strict=True)
                for index, (ours, theirs) in enumerate(pairs):
                    found = list(mismatches(ours, theirs, _tolerance(theirs)))
                    if found and isinstance(theirs, torch.Tensor):
                        exact = _second_opinion(given, trial.inputs)[index]
                        exact = exact.to(theirs.dtype)
                        found = list(mismatches(ours, exact, _tolerance(exact))) and found
                    yield from found


def _second_opinion(request: CompileInputs, inputs: Sequence[torch.Tensor]) -> list[Any]:
    """PyTorch's results, computed another way.

    On the CPU, in wider floats: half kernels round at each step, and devices differ on ties.
    """
    widened = [each.to("cpu", _WIDER.get(each.dtype, each.dtype), copy=True) for each in inputs]
    args, kwargs = request.signature.arguments(widened)
    with torch.no_grad():
        return pytree.tree_leaves(request.source.reference(*args, **kwargs))


def _tolerance(expected: Any) -> Tolerance:
    """Elementwise, with a floor that grows with the largest magnitude only so far."""
    if not isinstance(expected, torch.Tensor) or not expected.numel():
        return Tolerance(rtol=1e-6)
    if expected.dtype in HALF_DTYPES:
        eps = torch.finfo(expected.dtype).eps
        return Tolerance(rtol=10 * eps, atol=eps, max_error=2 * eps)
    largest = float(expected.abs().nan_to_num(0, 0, 0).max()) if expected.is_floating_point() else 1
    return Tolerance(rtol=1e-4, atol=1e-5 * min(max(largest, 1), 100))


def _width(tolerance: Tolerance) -> tuple[float, float]:
    return tolerance.rtol, tolerance.atol


def settled(case: Case, inputs: Sequence[torch.Tensor], result: Any) -> Any:
    """Where PyTorch leaves open which of equal values an index points to, the value pointed to."""
    name, sample = case.entry.name, case.sample
    if name not in _RANKING or sample.kwargs.get("stable") or not inputs[0].ndim:
        return result
    if inputs[0].dtype == torch.float32 and name != "mode":
        return result  # Random float32 values have no ties.
    if isinstance(result, torch.Tensor) and name != "argsort":
        return result
    indices = result if name == "argsort" else result[1]
    position = 1 if name in ("topk", "kthvalue") else 0
    dim = sample.args[position] if len(sample.args) > position else sample.kwargs.get("dim", -1)
    indices = indices if indices.ndim == inputs[0].ndim else indices.unsqueeze(dim)
    pointed = inputs[0].gather(dim, indices)
    return pointed if name == "argsort" else (result[0], pointed)


def _pytorch_exports(function: Any, inputs: Any) -> bool:
    class Samples(torch.nn.Module):
        def forward(self, *inputs: Any) -> Any:
            return function(*inputs)

    def varying(given: Any) -> dict[int, Any]:
        ends = zip(given.min, given.max, strict=True) if isinstance(given, Input) else ()
        return {axis: torch.export.Dim.AUTO for axis, (low, high) in enumerate(ends) if low < high}

    examples = pytree.tree_map(example_of, inputs)
    shapes = {"inputs": pytree.tree_map(varying, inputs)}
    try:
        torch.export.export(Samples(), examples, dynamic_shapes=shapes, strict=False)
    except Exception:
        return False
    return True
