"""`check_opinfo`: fails unless the samples of an OpInfo entry convert and match."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from poros_py.testing.checking import check, listed
from poros_py.testing.converter_checks import check_samples
from poros_py.testing.failures import CheckFailed
from poros_py.testing.opinfo.cases import cases_of, find_entry
from poros_py.testing.opinfo.running import (
    Verdict,
    has_empty_tensor,
    run_entry,
    settled,
    suite_options,
)


def check_opinfo(
    entry: Any,
    dtype: torch.dtype = torch.float32,
    *,
    dynamic: bool = False,
    samples: int | None = None,
    converters: Iterable[Callable[..., Any]] = (),
) -> None:
    """Fails unless the entry's samples convert and match; an empty one need only match.

    `entry` is the name of one of PyTorch's OpInfo entries, or an `OpInfo` for an op of your own.
    `samples` limits how many are tried, and `dynamic` gives their shapes ranges. With `converters`,
    the samples' calls of their ops are made directly, and each must go through its converter.
    """
    __tracebackhide__ = True
    entry = find_entry(entry) if isinstance(entry, str) else entry
    if claimed := listed(converters):
        for converter in claimed:
            check_samples(converter, entry, dtype, dynamic, samples)
        return
    outcome = run_entry(entry, dtype, dynamic, samples)
    if outcome.verdict is not Verdict.CONVERTS:
        lines = [f"{outcome.entry}: {outcome.verdict}", *outcome.reasons]
        if failure := _first_failure(entry, dtype, dynamic, samples):
            message = "\n".join([*lines, "", str(failure)])
            raise CheckFailed(message, failure.reproducer) from failure.__cause__
        raise CheckFailed("\n".join(lines))


def _first_failure(
    entry: Any, dtype: torch.dtype, dynamic: bool, samples: int | None
) -> CheckFailed | None:
    """`check`'s failure on one sample, which names the converter and can be reproduced."""
    for case in cases_of(entry, dtype, suite_options().device.type, samples):
        if case.run(case.tensors) is not None and not has_empty_tensor(case):
            try:
                check(
                    lambda *x, case=case: settled(case, x, case(*x)),
                    tuple(case.dynamic_input() if dynamic else case.tensors),
                )
            except CheckFailed as failure:
                return failure
    return None
