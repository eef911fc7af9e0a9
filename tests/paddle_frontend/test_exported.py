"""Real models, compiled as they were saved. `graphs/paddle/exported.py` says how to give them."""

import pytest

import poros_py as poros
from graphs.paddle import exported
from poros_py.frontends.paddle.reader import read_program
from poros_py.testing import assert_matches
from poros_py.verification.comparison import errors
from poros_py.verification.detections import in_order_of

pytestmark = pytest.mark.slow

SIZED_BY_DATA = ("multiclass_nms3", "matrix_nms", "generate_proposals", "while")
FLOAT = {"relative_l2": 1e-4, "max_error": 1e-3}
QUANTIZED = {"relative_l2": 0.1, "max_error": 0.2}
"""One value that rounds to the next step changes all that follows. The ops alone match exactly."""


@pytest.mark.parametrize("name", exported.names())
def test_exported_model(name, tmp_path, record_property):
    recording = exported.record_model(name, tmp_path)
    compiled = poros.compile(recording.model, exported.ranges(recording), precision="fp32")
    ops = {op.name.removeprefix("pd_op.") for op in read_program(recording.model).body.walk()}
    tolerance = QUANTIZED if "quantize_linear" in ops else FLOAT
    for run in recording.runs:
        expected = list(run.outputs.values())
        assert len(expected[0].unique()) > 100, "the weights let too little through to tell by"
        results = compiled(*run.inputs)
        results = in_order_of(list(results) if len(expected) > 1 else [results], expected)
        assert_matches(results, expected, **tolerance)
        record_property("float32", errors(results, expected))

    report = compiled.report
    assert not [each for each in report.fallbacks if "diverge" in each.reason]
    if ops.isdisjoint(SIZED_BY_DATA):
        assert report.fallbacks == []
    for executable in compiled._executables:  # One for each graph variant.
        engines = [engine.summary() for engine in executable.engines]
        if "while" not in ops:
            assert len(engines) == 1
        assert sum(any("conv" in op for op in each.ops) for each in engines) == 1
