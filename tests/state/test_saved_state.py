"""State is saved and copied with a compiled model, and can be reset."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches

ONE = torch.ones(2)


class Stream(nn.Module):
    """Gives `scale * (rebound + written + first)`."""

    def __init__(self):
        super().__init__()
        self.scale, self.first = nn.Parameter(ONE.clone()), None
        self.register_buffer("rebound", ONE * 10)
        self.register_buffer("written", ONE * 100)
        self.register_buffer("unread", ONE * 0)

    def forward(self, x):
        self.first = x * 1000 if self.first is None else self.first
        self.rebound, self.unread = self.rebound + x, self.unread + 1
        return self.scale * (self.rebound + self.written.add_(x) + self.first)


@pytest.fixture(scope="module")
def shared():
    return poros.compile(Stream(), (torch.randn(2),))


@pytest.fixture
def stream(shared):
    shared.reset_state()
    assert_matches(shared(ONE), ONE * 1112)
    return shared


def through_a_file(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    return poros.load(file)


@pytest.mark.parametrize(
    "again",
    [
        through_a_file,
        pytest.param(copy.deepcopy, marks=pytest.mark.slow),
        pytest.param(lambda model: pickle.loads(pickle.dumps(model)), marks=pytest.mark.slow),
    ],
)
def test_a_copy_goes_on_alone_and_resets_to_the_start(stream, again):
    other = again(stream)
    assert_matches([other(ONE * 2), stream(ONE)], [ONE * 1116, ONE * 1114])
    other.reset_state()
    assert_matches([other(ONE * 2), stream(ONE)], [ONE * 2114, ONE * 1116])


def test_new_weights_keep_the_state_that_they_do_not_name(stream):
    other = copy.copy(stream)
    other.load_weights({"scale": ONE * 2, "rebound": ONE * 20, "unread": ONE})
    assert_matches(other(ONE * 2), ONE * 2 * (22 + 103 + 1000))
    other.reset_state()
    assert_matches(other(ONE * 2), ONE * 2 * (22 + 102 + 2000))


@pytest.mark.slow
def test_state_in_and_out_of_inference_mode():
    with torch.inference_mode():
        compiled = poros.compile(Stream(), (torch.randn(2),))
        assert_matches(compiled(ONE), ONE * 1112)
    assert_matches(compiled(ONE), ONE * 1114)
    compiled.reset_state()
    assert_matches(compiled(ONE), ONE * 1112)


def test_what_is_no_binary_file(shared):
    (closed := io.BytesIO()).close()
    for file in (io.StringIO(), None, closed):
        for use in (shared.save, poros.load):
            with pytest.raises(poros.PorosError, match=r"open binary file|closed file"):
                use(file)
    shared.save(file := io.BytesIO())
    with pytest.raises(poros.PorosError, match=r"seek\(0\)"):
        poros.load(file)
    with pytest.raises(poros.PorosError, match="give a path"):
        shared.export_plan(file)
