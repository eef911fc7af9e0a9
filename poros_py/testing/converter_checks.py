"""`check_converter`: tries a converter on the hard cases."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import OpOverload, pytree, schema_of
from poros_py.graph.types import dtype_name
from poros_py.network.provenance import definition_of, name_of
from poros_py.network.registry import constant_parameters
from poros_py.testing.calls import Call, digest
from poros_py.testing.checking import TOLERANCES, check, tolerances_for
from poros_py.testing.claims import ops_of
from poros_py.testing.examples import best_example, calls_in, guessed_example, opinfo_calls
from poros_py.testing.failures import CheckFailed
from poros_py.testing.findings import FAULTS, Finding, Findings
from poros_py.testing.hard_cases import GROUPS, HardCase
from poros_py.testing.opinfo.cases import cases_of
from poros_py.testing.trying import Trier, model_of, tolerance_of
from poros_py.verification.comparison import Tolerance

_DEFAULTS = {name: dataclasses.replace(each, atol=1e-6) for name, each in TOLERANCES.items()}
"""`check`'s tolerances with a floor, for the cases whose results are all tiny."""


def check_converter(
    converter: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    skip: Collection[str] = (),
    executor: str = "auto",
    rtol: float | None = None,
    atol: float | None = None,
    max_error: float | None = None,
    relative_l2: float | None = None,
) -> Findings:
    """Tries a converter on variations of one call of its op, and returns how it fared on each.

    Fails if it is wrong or crashes on any, or converts none. Declining a case is no failure.

    Args:
        converter: A function registered with `@converter`.
        args: The op's arguments in one valid call. The default comes from OpInfo or the schema.
        kwargs: That call's keyword arguments.
        skip: Groups such as "dtypes", or cases such as "NaN", to leave out.
        executor: "gpu", "simulator", or "auto" for the GPU where there is one.
        rtol, atol, max_error, relative_l2: As for `assert_matches`.
    """
    __tracebackhide__ = True
    converter, ops = ops_of(converter)
    skipped = {skip} if isinstance(skip, str) else set(skip)
    cases = [
        (group, case)
        for example in _examples(converter, ops, args, kwargs or {})
        for group, case in _cases(_as_the_converter_asks(converter, example))
    ]
    if unknown := skipped - {*GROUPS, *(label for each in cases for label in _labels(*each))}:
        raise PorosError(f"skip has {min(unknown)!r}; name a case, or one of {', '.join(GROUPS)}")
    kept = [each for each in cases if skipped.isdisjoint(_labels(*each))]
    tolerances = tolerances_for(rtol, atol, max_error, relative_l2)
    return _tried(converter, kept, executor, _DEFAULTS if tolerances is TOLERANCES else tolerances)


def check_samples(
    converter: Any, entry: Any, dtype: torch.dtype, dynamic: bool, samples: int | None
) -> None:
    """Fails unless the converter converts each call of its op in an OpInfo entry's samples."""
    __tracebackhide__ = True
    converter, ops = ops_of(converter)
    calls = calls_in(cases_of(entry, dtype, "cpu", samples), ops)
    if not calls:
        raise CheckFailed(
            f"{name_of(converter)} ({definition_of(converter)}) is never called: no "
            f"{dtype_name(dtype)} sample of {entry.full_name} calls {', '.join(map(str, ops))}"
        )
    cases = []
    for call in sorted(calls, key=lambda call: str(call.op)):
        case = HardCase(str(call), _as_the_converter_asks(converter, call))
        cases.append(
            ("OpInfo", [case, *GROUPS["dynamic shapes"](case.call)][-1] if dynamic else case)
        )
    _tried(converter, cases, "auto", _DEFAULTS, (*FAULTS, "declines"))


def _tried(
    converter: Callable[..., Any],
    cases: Sequence[tuple[str, HardCase]],
    executor: str,
    tolerances: Mapping[str, Tolerance],
    faults: Collection[str] = FAULTS,
) -> Findings:
    """Tries each case with its group. Fails if a verdict is in `faults`, or if none converts."""
    __tracebackhide__ = True
    trier = Trier(executor, tolerances)
    results = []
    for group, case in cases:
        results.append(Finding(str(case.call.op), group, case.name, str(case.call), *trier(case)))
        if group == "example" and results[-1].verdict in FAULTS:
            break  # Its variations would only say the same again.
    findings = Findings(name_of(converter), definition_of(converter), results)
    failed = [index for index, each in enumerate(results) if each.verdict in faults]
    if not failed and any(each.verdict == "converts" for each in results):
        return findings
    if not failed:
        raise CheckFailed(str(findings))
    first, case = results[failed[0]], cases[failed[0]][1]
    message = f"{findings}\n\nThe first to fail is {first.op}({first.arguments})."
    try:  # `check` adds the converter's layers or its traceback, and what reproduces the failure.
        limits = dataclasses.asdict(tolerance_of(case, tolerances))
        del limits["strays"]
        check(*model_of(case), converters=[converter], executor=executor, **limits)
    except CheckFailed as error:
        raise CheckFailed(f"{message}\n{error}", error.reproducer) from error.__cause__
    raise CheckFailed(message)


def _as_the_converter_asks(converter: Callable[..., Any], call: Call) -> Call:
    """The call with those operands as weights for which the converter takes a `torch.Tensor`."""
    try:
        constants = constant_parameters(converter, call.op)
    except Exception:  # Its annotations are broken, which every case is about to show.
        return call
    return dataclasses.replace(call, constants=call.constants | constants)


def _examples(
    converter: Callable[..., Any], ops: Sequence[OpOverload], args: Any, kwargs: Mapping[str, Any]
) -> list[Call]:
    if args is None and not kwargs:
        found = [
            best_example(x[1]) if (x := opinfo_calls(op)) else guessed_example(op) for op in ops
        ]
        if not any(found):
            raise PorosError(
                f"no valid call of {ops[0]} was found for {name_of(converter)}; give one as args"
            )
        return list(filter(None, found))
    args = [args] if isinstance(args, torch.Tensor | Input) else list(args or ())
    calls, refusals = [], []
    for op in ops:
        try:
            call = _on_host_if_it_runs(_given(op, args, kwargs))
            call.mapped(torch.clone)()
            calls.append(call)
        except Exception as error:  # A custom op may raise anything.
            refusals.append(f"\n  {schema_of(op)}: {type(error).__name__}: {error}")
    if not calls:
        raise PorosError(f"PyTorch refuses the example; give a valid call of:{''.join(refusals)}")
    return calls


def _given(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    """An `nn.Parameter` is a weight, and an `Input` stands for a tensor of its opt shape."""
    generator = torch.Generator().manual_seed(0)

    def sample(given: Input) -> torch.Tensor:
        if given.example is not None:
            return given.example
        values = torch.randn(given.opt, generator=generator)
        return (values if given.dtype.is_floating_point else values > 0).to(given.dtype)

    call = Call.of(op, *pytree.tree_map_only(Input, sample, (list(args), dict(kwargs))))
    weights = {
        name
        for name in call.arguments
        if any(isinstance(x, torch.nn.Parameter) for x in call.tensors([name]))
    }
    return dataclasses.replace(call.mapped(torch.Tensor.detach), constants=frozenset(weights))


def _on_host_if_it_runs(call: Call) -> Call:
    """A bad index raises on the CPU, but leaves a GPU unusable."""
    on_host = call.mapped(torch.Tensor.cpu)
    return call if on_host.result() is None else on_host


def _cases(example: Call) -> Iterator[tuple[str, HardCase]]:
    """The example, and each variation that PyTorch runs and that no earlier one has made."""
    yield "example", HardCase("as given", example)
    seen = {_fingerprint(HardCase("", example))}
    for group, vary in GROUPS.items():
        for case in vary(example):
            if (key := _fingerprint(case)) not in seen and case.call.is_telling():
                seen.add(key)
                yield group, case


def _fingerprint(case: HardCase) -> str:
    call = case.call
    values = {each.name: call.value(each.name) for each in schema_of(call.op).arguments}
    whole = dataclasses.replace(call, arguments=values)
    return repr((str(whole), digest(whole.tensors()), case.ranges, case.is_chained))


def _labels(group: str, case: HardCase) -> Iterable[str]:
    """What `skip` may call the case: "NaN" stands for "NaN in x" too."""
    return group, case.name, case.name.partition(" in ")[0]
