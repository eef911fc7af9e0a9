"""Where Paddle and PyTorch disagree, the compiled model sides with Paddle."""

import pytest
import torch

import poros_py as poros
from graphs.paddle.differences import DIFFERENCES
from graphs.paddle.samples import normal
from poros_py.frontends.paddle import load_paddle
from poros_py.testing import assert_matches
from poros_py.testing.paddle import PaddleCase, assert_matches_paddle, record, recorded

TOLERANCE = {"rtol": 1e-6, "atol": 1e-6}


def over(differences):
    return pytest.mark.parametrize("difference", differences, ids=lambda each: each.case.name)


@over(DIFFERENCES)
def test_the_rule_gives_what_paddle_is_known_to(difference):
    recording = record(difference.case)
    module = load_paddle(recording.model).traceable
    assert_matches_paddle(module, recording, **TOLERANCE)
    result = module(*recording.runs[-1].inputs)
    assert difference.shape is not None or difference.values is not None
    if difference.shape is not None:
        assert result.shape == difference.shape
    if difference.values is not None:
        known = torch.tensor(difference.values, dtype=result.dtype)
        assert_matches(result.flatten(), known, **TOLERANCE)


@over([each for each in DIFFERENCES if each.in_torch])
@pytest.mark.filterwarnings("ignore:Default grid_sample")
def test_pytorch_gives_something_else(difference):
    (run,) = record(difference.case).runs
    (expected,) = run.outputs.values()
    with pytest.raises((AssertionError, RuntimeError)):
        assert_matches(difference.in_torch(*run.inputs), expected, atol=1e-2)


@over(DIFFERENCES)
def test_the_engine_gives_what_paddle_does(difference):
    recording = record(difference.case)
    compiled = poros.compile(recording.model, difference.case.inputs, fallback=False)
    assert_matches_paddle(compiled, recording, **TOLERANCE)


def test_output_padding_as_large_as_the_stride_is_refused_as_paddle_refuses_it():
    def build(extra):
        return lambda paddle, x: paddle._C_ops.conv2d_transpose(
            x, paddle.ones([1, 1, 1, 3]), [1, 1], [0, 0], extra, [], "EXPLICIT", 1, [3, 3], "NCHW"
        )

    x = normal(1, 1, 1, 4)
    valid = record(PaddleCase("dilated-transpose", build([0, 0]), (x,))).model

    def write(paddle, folder):
        with pytest.raises(ValueError, match="are inconsistent") as refusal:
            build([0, 2])(paddle, paddle.to_tensor(x.numpy()))
        (folder / "refusal.txt").write_text(str(refusal.value), encoding="utf-8")

    assert (recorded("refused-output-padding", write) / "refusal.txt").exists()
    module = load_paddle(valid).traceable
    module.program.body.ops[-1].attributes["output_padding"] = [0, 2]
    with pytest.raises(poros.PorosError, match=r"conv2d_transpose.*output_padding"):
        module(x)
