import json
import shutil

import pytest

from graphs.paddle.samples import dynamic_input
from poros_py.frontends.paddle.block_arguments import copied_block_arguments
from poros_py.testing.paddle import PaddleCase, is_replaying, record


def small_network(paddle, x):
    norm = paddle.nn.BatchNorm2D(3)
    norm.eval()
    y = paddle.nn.functional.relu(norm(paddle.nn.Conv2D(2, 3, 3)(x)))
    return paddle.static.nn.cond(y.mean() > 1, lambda: paddle.tanh(y), lambda: y * 2)


@pytest.fixture(scope="session")
def small():
    """A recording with weights, attributes of most kinds, and control flow."""
    return record(PaddleCase("small", small_network, (dynamic_input((1, 2, 3), 2, 5, 5),)))


@pytest.fixture
def model(small, tmp_path):
    """A copy of its program, to be changed."""
    return shutil.copytree(small.model.parent, tmp_path / "my [first] model") / "model.json"


@pytest.fixture
def edit(model):
    """Changes the copy through a function of its document and its outermost ops."""

    def apply(change):
        document = json.loads(model.read_text(encoding="utf-8"))
        change(document, document["program"]["regions"][0]["blocks"][0]["ops"])
        model.write_text(json.dumps(document), encoding="utf-8")

    return apply


@pytest.fixture
def paddle():
    """For what a recording cannot stand in for."""
    if is_replaying():
        pytest.skip("needs Paddle itself")
    import paddle

    with copied_block_arguments(paddle):
        yield paddle
