"""A seeded choice of each entry's float32 samples."""

import pytest
import torch

from graphs.opinfo.expected import EXPECTED
from poros_py.testing.opinfo.cases import entry_names, find_entry
from poros_py.testing.opinfo.running import Verdict, run_entry


@pytest.mark.parametrize("entry", entry_names())
def test_entry(entry, poros_device, record_property):
    samples = 10 if poros_device == "cuda" or entry in EXPECTED else 3
    outcome = run_entry(entry, torch.float32, False, samples)
    if outcome.verdict is Verdict.CONSTANT and samples < 10:  # Those few said nothing.
        outcome = run_entry(entry, torch.float32, False, 10)
    record_property("outcome", outcome.to_json())
    verdict, reason = EXPECTED.get(entry, (Verdict.CONVERTS, ""))
    if not find_entry(entry).supports_dtype(torch.float32, poros_device):
        verdict, reason = Verdict.NO_SAMPLES, ""
    assert outcome.verdict is verdict, "\n".join(outcome.reasons)
    assert all(reason in each for each in outcome.reasons), "\n".join(outcome.reasons)
