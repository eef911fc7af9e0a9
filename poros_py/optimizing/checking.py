"""Compares parts with PyTorch on the calls of a real run, and times them."""

import dataclasses
from typing import Any

import torch
from torch import nn

from poros_py.errors import PorosError, first_line
from poros_py.optimizing.calls import Call, Kind
from poros_py.optimizing.fingerprint import Fingerprint
from poros_py.optimizing.parts import Part, Router
from poros_py.optimizing.results import Values, differences, summary, unequal, values_of
from poros_py.optimizing.running import same_draws
from poros_py.tuning import seconds_per_call
from poros_py.verification.comparison import Tolerance, errors
from poros_py.verification.tolerances import own_precision, tolerance_of

ALL_CALLS_UP_TO = 64
THEN_ONE_IN = 16
TIMED_ON = ("cuda",)
_SMALL = 1024


def tolerance_for(parts: list[Part]) -> Tolerance:
    """The loosest that any of the parts was compiled to."""
    each = [tolerance_of(part.compiled._captured, 0) for part in parts]
    return Tolerance(*map(max, zip(*map(dataclasses.astuple, each), strict=True)))


def is_lowered_by_auto(part: Part) -> bool:
    """Whether `precision="auto"` put a float32 module in a lower precision."""
    captured = part.compiled._captured
    is_float32 = own_precision(captured.nodes[0]) == "fp32"
    is_lower = part.compiled.report.precision != "fp32"
    return captured.options.precision == "auto" and is_float32 and is_lower


class Checker(Router):
    """Makes each call both in a part and in PyTorch, one of them on a copy of its arguments.

    The run goes on from PyTorch's results, or from the part's if it `follows_engines`.
    """

    def __init__(
        self, module: nn.Module, fingerprint: Fingerprint, parts: list[Part], follows_engines: bool
    ) -> None:
        super().__init__(module, fingerprint, parts)
        self._follows_engines = follows_engines
        self.faults: dict[Part, str] = {}

    def serve(self, part: Part, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        real = Call(args, kwargs)
        is_due = part.calls < ALL_CALLS_UP_TO or not part.calls % THEN_ONE_IN
        if not self._follows_engines and not is_due:
            return self.__wrapped__(*args, **kwargs)
        ours, theirs = (real, real.copied()) if self._follows_engines else (real.copied(), real)
        try:
            with same_draws():
                actual = part(*ours)
        except (PorosError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.faults.setdefault(part, f"it fails on a real call: {first_line(error)}")
            return self.__wrapped__(*args, **kwargs)
        expected = self.__wrapped__(*theirs.args, **theirs.kwargs)
        self._compare(part, _observed(actual, ours), _observed(expected, theirs))
        return actual if self._follows_engines else expected

    def _compare(self, part: Part, actual: Values, expected: Values) -> None:
        if found := differences(actual, expected, tolerance_for([part])):
            self.faults.setdefault(part, f"it differs on a real call: {summary(found)}")
            return
        paths = unequal(actual, expected)
        worst = errors(*([each[path] for path in paths] for each in (actual, expected)))[0]
        part.findings.max_error = max(part.findings.max_error, worst)
        part.findings.verified_calls += 1


def _observed(result: Any, call: Call) -> Values:
    return values_of({"result": result, "arguments": tuple(call)}, "call")


def time_part(router: Router, part: Part, kind: Kind) -> None:
    """Notes the time of a call through the router and of one in PyTorch, if engines are real."""
    device = part.compiled._captured.options.device
    if device.type not in TIMED_ON:
        return
    example = kind.example.call()

    def seconds(forward: Any) -> float:
        def call() -> Any:  # A call may grow its cache, or move a position on.
            args, kwargs = example.copied(lambda x: x.clone() if x.numel() < _SMALL else x)
            return forward(*args, **kwargs)

        return seconds_per_call(call, device)

    with kind.as_in_the_run(), same_draws():
        part.findings.milliseconds = seconds(router) * 1e3
        part.findings.pytorch_milliseconds = seconds(router.__wrapped__) * 1e3
