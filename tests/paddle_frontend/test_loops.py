"""What recurrent and looping programs do beyond matching Paddle."""

import pytest
import torch

import poros_py as poros
from graphs.paddle import lists
from graphs.paddle.samples import normal
from poros_py.frontends.paddle import load_paddle
from poros_py.testing.paddle import (
    assert_matches_paddle,
    load_recording,
    record,
    recorded,
    run_model,
    save_runs,
)


def test_a_layer_saved_by_jit_lacks_its_dropout_state():
    x = normal(2, 6, 3)

    def write(paddle, folder):
        layer = paddle.nn.LSTM(3, 8)
        layer.eval()
        spec = [paddle.static.InputSpec([None, None, 3])]
        paddle.jit.save(layer, str(folder / "model"), input_spec=spec)
        save_runs(folder, run_model(paddle, folder / "model.json", [[x]]))

    recording = load_recording(recorded("jit-lstm", write))
    assert "dropout_state" in recording.model.read_text(encoding="utf-8")
    compiled = poros.compile(recording.model, (x,), precision="fp32", fallback=False)
    assert_matches_paddle(compiled, recording)


def test_a_variable_that_no_step_has_set_is_an_error():
    case = next(each for each in lists.CASES if each.name.endswith("first_set_in_a_loop"))
    model, x = record(case).model, normal(3, 4)
    for run in (load_paddle(model).traceable, poros.compile(model, (x,))):
        with pytest.raises((RuntimeError, poros.PorosError), match="ran no step"):
            run(x + 100)


def test_an_assert_is_checked_on_every_call():
    compiled = poros.compile(record(lists.ASSERTING).model, lists.ASSERTING.inputs)
    with pytest.raises(RuntimeError, match="an assert of the Paddle program failed"):
        compiled(-torch.ones(3))


def test_unknown_ops_are_listed_before_anything_is_said_about_weights(model, edit):
    edit(lambda _, ops: [op.update({"#": "1.novel"}) for op in ops if op["#"] == "1.relu"])
    model.with_suffix(".pdiparams").unlink()
    with pytest.raises(poros.PorosError, match=r"no rule: pd_op.novel"):
        load_paddle(model)
