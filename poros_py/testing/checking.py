"""`check`: compile a model, and fail unless all of it converts and agrees with its source."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from poros_py.compiled import CompiledModel
from poros_py.compiler import Compilation
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import example_of
from poros_py.lowering.legalizer import ASKED_FOR
from poros_py.network.crashes import strict_converters
from poros_py.observations import observe
from poros_py.options import Options
from poros_py.reopening import is_saved_model, reopened
from poros_py.reporting import report_of
from poros_py.runtime.engine import Engine
from poros_py.testing.claims import ops_of, why_no_layers
from poros_py.testing.failures import CheckFailed as CheckFailed
from poros_py.testing.reproducing import Evidence
from poros_py.verification.blame import ResultsDiffer, worst_error
from poros_py.verification.comparison import Tolerance, mismatches
from poros_py.verification.verifier import coarsest_precision

TOLERANCES = {
    "exact": Tolerance(),
    "fp32": Tolerance(rtol=1e-4, max_error=1e-5),
    "tf32": Tolerance(rtol=5e-3, max_error=5e-3),
    "fp16": Tolerance(rtol=5e-3, max_error=5e-3),
    "bf16": Tolerance(rtol=3e-2, max_error=3e-2),
}
MAX_SIMULATED_AGAIN = 100_000
"""Beside a real engine the simulator runs its first call, then those with this few elements."""


def check(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str | None = None,
    executor: str = "auto",
    expected: Any = None,
    converters: Iterable[Callable[..., Any]] = (),
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    relative_l2: float | None = None,
) -> CompiledModel:
    """Fails unless an engine is built, nothing falls back, and the results match the source's.

    They are compared in structure, shape, dtype and value, at the min, opt and max shapes. On the
    GPU each engine must also agree with the simulator. A user's converter that crashes fails the
    check even where a decomposition could step in, and each of `converters` must make layers.
    `expected` is the result on the example inputs by another oracle, which must be matched too.
    The tolerances are `assert_matches`'s.
    """
    __tracebackhide__ = True
    limits = {"rtol": rtol, "atol": atol, "max_error": max_error, "relative_l2": relative_l2}
    tolerances = tolerances_for(**limits)
    claimed = [ops_of(each)[0] for each in listed(converters)]
    settings: dict[str, Any] = {"precision": precision, "fallback": False, "keep_simulations": True}
    evidence = None
    try:
        with strict_converters():
            if is_saved_model(model):
                compilation = reopened(model, (inputs, kwargs or {}), executor, **settings)
                assert compilation.given is not None
                evidence = Evidence(compilation.given, compilation.options, claimed, limits)
            else:
                given = CompileInputs.of(model, inputs, kwargs)
                options = Options.of(given.nearest_gpu, executor=executor, **settings)
                evidence = Evidence(given, options, claimed, limits)
                observe(options.device)
                compilation = Compilation.of(given, options)
            evidence.compilation = compilation
            compiled = _verified(compilation, claimed, tolerances)
        if expected is not None:
            _match_other_oracle(compiled, evidence, expected, tolerances)
    except PorosError as error:
        if evidence is not None and isinstance(error, ResultsDiffer):
            evidence.tensors = error.tensors
        # Our own errors only repeat the message. What caused them is the user's to see.
        raise CheckFailed(str(error), evidence) from error.__cause__
    return compiled


def listed(converters: Any) -> list[Callable[..., Any]]:
    """The converters as a list, even if one was given alone."""
    return (
        list(converters) if isinstance(converters, list | tuple | set | Iterator) else [converters]
    )


def _verified(
    compilation: Compilation,
    claimed: Sequence[Callable[..., Any]],
    tolerances: Mapping[str, Tolerance],
) -> CompiledModel:
    captured = compilation.captured
    report = report_of(captured, compilation.executables, {})
    ops = [str(x.target) for nodes in captured.nodes for x in nodes if hasattr(x.target, "tags")]
    _fail_on(filter(None, (why_no_layers(each, report, ops) for each in claimed)))
    left = {each.op for each in report.fallbacks if not each.reason.endswith(ASKED_FOR)}
    _fail_on(dict.fromkeys(str(each) for each in report.refusals if each.op in left))
    with beside_the_simulator(compilation, tolerances[coarsest_precision(captured)]):
        compiled = CompiledModel(compilation.finish(tolerances))
    if not compiled.report.engines:
        raise CheckFailed("no engine was built: the result does not depend on any converter")
    return compiled


def _match_other_oracle(
    compiled: CompiledModel, evidence: Evidence, expected: Any, tolerances: Mapping[str, Tolerance]
) -> None:
    assert evidence.compilation is not None
    examples = list(map(example_of, evidence.given.given))
    args, named = evidence.given.signature.arguments(examples)
    actual = compiled(*args, **named)
    evidence.tensors = {"inputs": examples, "expected": expected, "actual": actual}
    evidence.has_other_oracle = True
    observe(evidence.options.device, worst_error(actual, expected))
    tolerance = tolerances[coarsest_precision(evidence.compilation.captured)]
    _fail_on(mismatches(actual, expected, tolerance))


def assert_matches(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    relative_l2: float | None = None,
) -> None:
    """Fails unless structure, shapes, dtypes, NaN positions and values agree.

    Integers and bools must be equal. A float may be off by `atol + rtol * |expected| + max_error *
    largest magnitude`, and a whole result by `relative_l2`. Giving any of them clears the float32
    defaults, `rtol=1e-4` and `max_error=1e-5`.
    """
    __tracebackhide__ = True
    tolerance = _tolerance(rtol, atol, max_error, relative_l2) or TOLERANCES["fp32"]
    _fail_on(mismatches(actual, expected, tolerance))


@contextlib.contextmanager
def beside_the_simulator(compilation: Compilation, tolerance: Tolerance) -> Iterator[None]:
    """Fails if a real engine that is called meanwhile disagrees with its simulation."""
    is_real = compilation.options.executor == "gpu"
    engines = [e for each in compilation.executables for e in each.engines] if is_real else []
    # Each of the two may be off by the tolerance, in opposite directions.
    doubled = Tolerance(*(2 * limit for limit in dataclasses.astuple(tolerance)))
    seen: set[Engine] = set()
    found: list[str] = []

    def compare(engine: Engine, inputs: Sequence[torch.Tensor], outputs: Sequence[Any]) -> None:
        if engine not in seen or sum(each.numel() for each in inputs) <= MAX_SIMULATED_AGAIN:
            seen.add(engine)
            simulated = engine.simulation([each.cpu() for each in inputs])
            found.extend(mismatches(simulated, list(outputs), doubled))

    for engine in engines:
        engine.observer = compare
    try:
        yield
    finally:
        for engine in engines:
            engine.observer = None
    _fail_on(f"the simulator disagrees with the engine: {each}" for each in found)


def tolerances_for(
    rtol: float | None, atol: float | None, max_error: float | None, relative_l2: float | None
) -> dict[str, Tolerance]:
    """The tolerance for each precision: the given one, or else the defaults."""
    given = _tolerance(rtol, atol, max_error, relative_l2)
    return TOLERANCES if given is None else dict.fromkeys(TOLERANCES, given)


def _tolerance(
    rtol: float | None, atol: float | None, max_error: float | None, relative_l2: float | None
) -> Tolerance | None:
    if (rtol, atol, max_error) != (None, None, None):
        l2 = math.inf if relative_l2 is None else relative_l2
        return Tolerance(rtol or 0.0, atol or 0.0, max_error or 0.0, l2)
    return None if relative_l2 is None else Tolerance(max_error=1.0, relative_l2=relative_l2)


def _fail_on(differences: Iterable[str]) -> None:
    __tracebackhide__ = True
    if message := "\n".join(differences):
        raise CheckFailed(message)
