"""A seeded choice of each entry's float32 samples."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from graphs.opinfo.expected import EXPECTED
from poros_py.testing.opinfo.cases import cases_of, entry_names, find_entry
from poros_py.testing.opinfo.running import Verdict, run_entry

# Which of equal values `mode` points to is open, which the runner allows for by the entry's name.
CONVERTING = [name for name in entry_names() if name not in EXPECTED and name != "mode"]
# The last takes the remainder: alone, an entry such as `zeros_like` is a constant, with no engine.
_STARTS = [*range(0, len(CONVERTING) - 9, 10), len(CONVERTING)]
GROUPS = [CONVERTING[start:end] for start, end in itertools.pairwise(_STARTS)]


@pytest.fixture(autouse=True)
def _no_search_of_the_stack(monkeypatch):
    """PyTorch looks for its own test class with `inspect.stack`, a third of a test's time."""
    utilities = "torch.testing._internal.common_utils"
    monkeypatch.setattr(f"{utilities}.extract_test_fn", lambda: None, raising=False)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: f"{group[0]} to {group[-1]}")
def test_one_sample_of_each_entry(group, poros_device):
    """Ten entries share a compile. `test_entry` tells which of them is at fault."""
    cases = [
        case for x in group for case in cases_of(find_entry(x), torch.float32, poros_device, 1)
    ]
    together = SimpleNamespace(
        name="group",
        full_name="group",
        op=lambda tensors, case: case(*tensors),
        supports_dtype=lambda *_: True,
        sample_inputs=lambda *_: [
            SimpleNamespace(input=case.tensors, args=(case,), kwargs={}, summary=case.__str__)
            for case in cases
        ],
    )
    outcome = run_entry(together, torch.float32, False, None)
    assert outcome.verdict is Verdict.CONVERTS, "\n".join(outcome.reasons)
    assert outcome.samples == len(cases)


@pytest.mark.slow
@pytest.mark.parametrize("entry", entry_names())
def test_entry(entry, poros_device, record_property):
    outcome = run_entry(entry, torch.float32, False, 10)
    record_property("outcome", outcome.to_json())
    verdict, reason = EXPECTED.get(entry, (Verdict.CONVERTS, ""))
    if not find_entry(entry).supports_dtype(torch.float32, poros_device):
        verdict, reason = Verdict.NO_SAMPLES, ""
    assert outcome.verdict is verdict, "\n".join(outcome.reasons)
    assert all(reason in each for each in outcome.reasons), "\n".join(outcome.reasons)
