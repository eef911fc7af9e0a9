"""Every planted mistake is located at its op, and the correct ports show none."""

import copy

import pytest

import poros_py as poros
from examples.ocr_port import Recogniser
from graphs.paddle import ocr
from graphs.ports.recogniser import MISTAKES
from graphs.ports.small import IMAGE, PORTS, port_around
from poros_py.frontends.load import load_source
from poros_py.testing.paddle import assert_matches_paddle

QUICK = ("gate order in the weights",)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PORTS]
)
def test_small_port(name):
    case = PORTS[name]
    model, right, wrong = case.model(name), port_around(case.right), port_around(case.wrong)
    for port in (right, wrong):
        copied = poros.copy_weights(model, port)
        assert copied.unset == copied.unused == []
    if case.spoil:
        case.spoil(wrong)
    assert poros.diff(model, right, (IMAGE,)).first_divergence is None
    (found,) = poros.diff(model, wrong, (IMAGE,)).divergences
    assert case.paddle_op in found.a.op and case.aten in found.b.aten and case.words in str(found)
    # Module 1 is the op in question.
    assert found.b.layer.startswith("in 1")
    mirrored = poros.diff(wrong, model, (IMAGE,)).first_divergence
    assert mirrored.a.layer.startswith("in 1") and case.paddle_op in mirrored.b.op


@pytest.fixture(scope="module")
def recogniser():
    """The trained model's recording, its source, the port with its weights, and a line of text."""
    recording, port = ocr.record_model("rec"), Recogniser().eval()
    source = load_source(recording.model)
    copied = poros.copy_weights(source, port)
    assert copied.unset == copied.unused == []
    return recording, source, port, (recording.runs[1].inputs[0][..., :160],)


@pytest.mark.slow
def test_the_recognisers_port_gives_paddles_results_and_shows_no_fault(recogniser):
    recording, source, port, line = recogniser
    assert_matches_paddle(lambda x: port(x).detach(), recording, atol=1e-4)
    for pair in ((source, port), (port, source)):
        diff = poros.diff(*pair, line)
        assert diff.matches and diff.first_divergence is None and len(diff.values.rows) > 200


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_the_recogniser(recogniser, name):
    _, source, port, line = recogniser
    planted, port = MISTAKES[name], copy.deepcopy(port)
    planted.plant(port)
    first, *others = poros.diff(source, port, line).divergences
    assert planted.paddle_op in first.a.op and planted.aten in first.b.aten, first
    assert planted.cause in first.cause, first
    assert first.b.layer == f"in {planted.module}" or not planted.module, first
    assert len(others) == planted.others


@pytest.mark.slow
def test_six_mistakes_at_once(recogniser):
    _, source, port, line = recogniser
    names = ("batch norm eps", "missing bias", "hard sigmoid slope", "key weight transposed")
    planted = [MISTAKES[name] for name in (*names, "GELU for swish", "layer norm eps")]
    port = copy.deepcopy(port)
    for each in planted:
        each.plant(port)
    found = poros.diff(source, port, line).divergences
    assert [each.b.layer for each in found] == [f"in {each.module}" for each in planted]
