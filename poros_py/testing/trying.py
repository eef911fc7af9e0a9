"""Compiles one call of an op, and says how its converter fared."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from poros_py.api import compile
from poros_py.compiled import CompiledModel
from poros_py.errors import PorosError, first_line
from poros_py.graph.origin import coming_from
from poros_py.graph.torch_private import fake_mode, pytree, quiet_fake_failures, true_float32
from poros_py.graph.types import HALF_DTYPES, dtype_name
from poros_py.network.crashes import ConverterCrash, strict_converters
from poros_py.observations import observe
from poros_py.options import executor_device
from poros_py.testing.calls import digest
from poros_py.testing.findings import Verdict
from poros_py.testing.hard_cases import HardCase
from poros_py.verification.blame import worst_error
from poros_py.verification.comparison import Tolerance, mismatches
from poros_py.verification.samples import describe

_WIDER = {**dict.fromkeys(HALF_DTYPES, torch.float32), torch.float32: torch.float64}
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def model_of(case: HardCase) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The case as a model and its inputs."""

    def alone(*inputs: torch.Tensor) -> Any:
        with coming_from(str(case.call.op), "this call", ""):
            return case.call.with_inputs(inputs)()

    def chained(*inputs: torch.Tensor) -> Any:
        return pytree.tree_map_only(torch.Tensor, _negated, alone(*map(_negated, inputs)))

    if case.is_chained:
        return chained, tuple(map(_negated, case.call.inputs))
    return alone, case.ranges or tuple(case.call.inputs)


def _negated(x: torch.Tensor) -> torch.Tensor:
    return ~x if x.dtype == torch.bool else -x if x.dtype.is_signed else x


def tolerance_of(case: HardCase, tolerances: Mapping[str, Tolerance]) -> Tolerance:
    dtypes = {x.dtype for x in _tensors([case.call.tensors(), case.call.result()])}
    return tolerances[next((name for each, name in _PRECISIONS.items() if each in dtypes), "fp32")]


class Trier:
    """Tries cases. Those that differ in their inputs' values alone share an engine."""

    def __init__(self, executor: str, tolerances: Mapping[str, Tolerance]) -> None:
        self._executor = executor
        self._device = executor_device(executor, None)
        self._tolerances = tolerances
        self._compiled: dict[Any, CompiledModel] = {}

    def __call__(self, case: HardCase) -> tuple[Verdict, str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if flaw := _flaw_of_fake_kernel(case):
                return "is not tried", flaw
            try:
                compiled = self._compile(case)
            except ConverterCrash as error:
                return "crashes", first_line(error).partition("its converter ")[2].partition(") ")[
                    2
                ]
            except PorosError as error:
                return "is not tried", first_line(error)
            return _unconverted(case, compiled) or self._compared(case, compiled)

    def _compile(self, case: HardCase) -> CompiledModel:
        call = case.call
        weights = digest(call.tensors(call.constants))
        key = repr((call.op, str(call), weights, case.ranges, case.is_chained))
        if key not in self._compiled:
            with strict_converters():
                self._compiled[key] = compile(
                    *model_of(case), executor=self._executor, verify=False, cache=False
                )
        return self._compiled[key]

    def _compared(self, case: HardCase, compiled: CompiledModel) -> tuple[Verdict, str]:
        model, tolerance = model_of(case)[0], tolerance_of(case, self._tolerances)
        for inputs in _samples(case):
            where = f"at ({describe(inputs)}), " if case.ranges else ""
            with torch.no_grad(), true_float32():
                expected = model(*map(torch.clone, inputs))
                try:
                    actual = compiled(*inputs)
                except (PorosError, RuntimeError, IndexError) as error:
                    return "is wrong", f"{where}the engine fails: {first_line(error)}"
                difference = next(mismatches(actual, expected, tolerance), None)
                exact = _second_opinion(case, inputs, expected) if difference else None
                if exact is not None and not any(mismatches(actual, exact, tolerance)):
                    difference, expected = None, exact
            observe(self._device, worst_error(actual, expected))
            if difference:
                return "is wrong", where + difference
        return "converts", ""


def _unconverted(case: HardCase, compiled: CompiledModel) -> tuple[Verdict, str] | None:
    op, report = str(case.call.op), compiled.report
    if any(each.op == op and not each.stands_for for each in report.conversions):
        return None
    if refusal := next((each for each in report.refusals if each.op == op), None):
        return "crashes" if refusal.crashed else "declines", refusal.reason
    if fallback := next((each for each in report.fallbacks if each.op == op), None):
        return "declines", fallback.reason
    if any(each.stands_for == op for each in report.conversions):
        return "declines", "a decomposition takes its place"
    return "is not tried", "the op is not in the graph, or is computed at compile time"


def _samples(case: HardCase) -> Iterator[list[torch.Tensor]]:
    """The example and, for dynamic shapes, its smallest and a middle size."""
    if not case.ranges:
        yield list(model_of(case)[1])
        return
    for share in (0, 1, 2):
        inputs = [
            x[tuple(slice(low + (high - low) * share // 2) for low, high in ends)].contiguous()
            for x, each in zip(case.call.inputs, case.ranges, strict=True)
            for ends in [zip(each.min, each.max, strict=True)]
        ]
        if case.call.with_inputs(inputs).is_telling():
            yield inputs


def _second_opinion(case: HardCase, inputs: list[torch.Tensor], expected: Any) -> Any:
    """PyTorch's result in wider floats, since its own kernel may round or overflow on the way."""
    if case.is_chained:
        return None
    widened = case.call.with_inputs(inputs).mapped(lambda x: x.to(_WIDER.get(x.dtype, x.dtype)))
    if (exact := widened.result()) is None:
        return None
    return pytree.tree_map(lambda x, like: x if x is None else x.to(like.dtype), exact, expected)


def _flaw_of_fake_kernel(case: HardCase) -> str | None:
    """A custom op declares its results' types apart, and a converter is held to those."""
    if case.call.op.namespace in ("aten", "prims"):
        return None
    mode = fake_mode()
    with quiet_fake_failures():
        faked = case.call.mapped(mode.from_tensor)
        with mode:
            declared = _tensors(faked.result())
    real = _tensors(case.call.result())
    is_known = all(isinstance(size, int) for x in declared for size in x.shape)
    if declared and is_known and _types(declared) != _types(real):
        return f"the op returns {_types(real)}, but its fake kernel says {_types(declared)}"
    return None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _types(tensors: list[torch.Tensor]) -> str:
    return ", ".join(f"{dtype_name(x.dtype)}{list(x.shape)}" for x in tensors)
