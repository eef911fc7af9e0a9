"""Calls that PyTorch refuses for their shapes, although its tracer takes them."""

import itertools
import logging

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import poros_py as poros
from poros_py import Input, PorosError
from poros_py.graph.origin import Origin
from poros_py.graph.types import TensorType
from poros_py.network.shape_checks import shape_checks
from poros_py.testing import assert_matches, check

FLOAT, INDEX, MASK = torch.float32, torch.int64, torch.bool


def filled(x, mask):
    y = x.clone()
    y[mask] = 2.0
    return y


def dynamic_input(dtype, rank):
    return Input(min=(2,) * rank, opt=(3,) * rank, max=(3,) * rank, dtype=dtype)


def sample(dtype, shape):
    values = torch.rand(shape)
    return values if dtype == FLOAT else (values < 0.5).to(dtype)


ROWS = [(FLOAT, 2), (INDEX, 1), (FLOAT, 2)]
CASES = {
    "mask": (filled, [(FLOAT, 2), (MASK, 2)]),
    "index_put": (lambda x, i, y: x.index_put((i,), y, accumulate=True), ROWS),
    "index_add": (lambda x, i, y: x.index_add(0, i, y), ROWS),
    "index_reduce": (lambda x, i, y: x.index_reduce(0, i, y, "amax"), ROWS),
    "put": (lambda x, i, y: x.put(i, y, True), [(FLOAT, 1), (INDEX, 1), (FLOAT, 1)]),
    "select_scatter": (lambda x, y: x.select_scatter(y, 1, 0), [(FLOAT, 2), (FLOAT, 1)]),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, -3), [(FLOAT, 2), (FLOAT, 2)]),
    "diagonal_scatter": (torch.diagonal_scatter, [(FLOAT, 2), (FLOAT, 1)]),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CASES)
def test_every_call_in_range_is_answered_or_refused_as_by_pytorch(name, tmp_path):
    model, operands = CASES[name]
    check(model, [dynamic_input(*each) for each in operands]).save(tmp_path / "model.poros")
    compiled = poros.load(tmp_path / "model.poros")
    refused = 0
    for shapes in itertools.product(*(itertools.product((2, 3), repeat=n) for _, n in operands)):
        args = [sample(dtype, shape) for (dtype, _), shape in zip(operands, shapes, strict=True)]
        try:
            expected = model(*args)
        except (RuntimeError, IndexError):
            refused += 1
            with pytest.raises(PorosError, match="the model needs"):
                compiled(*args)
        else:
            assert_matches(compiled(*args), expected)
    assert refused


def test_attention_needs_a_value_for_each_key():
    compiled = check(F.scaled_dot_product_attention, [Input(min=(1, 2, 4), max=(1, 5, 4))] * 3)
    short, long = torch.randn(1, 2, 4), torch.randn(1, 3, 4)
    assert_matches(compiled(short, long, long), F.scaled_dot_product_attention(short, long, long))
    with pytest.raises(PorosError, match="the model needs"):
        compiled(short, long, short)


@pytest.mark.parametrize("wrap", [lambda model: model, torch.jit.script])
def test_fixed_shapes_that_do_not_fit_are_refused_unverified(wrap):
    with pytest.raises(PorosError, match=r"y\[mask\] = 2.0 .* not fit, \[2, 3\], \[3, 2\]"):
        poros.compile(wrap(filled), (torch.randn(2, 3), sample(MASK, (3, 2))), verify=False)


def shapes(most):
    return st.lists(st.integers(1, 2), max_size=most)


@settings(max_examples=300)
@given(st.lists(st.none() | shapes(2), min_size=1, max_size=3), shapes(4))
def test_an_assignment_fits_just_where_pytorch_takes_it(index_shapes, value_shape):
    if all(shape is None for shape in index_shapes):
        return
    graph = torch.fx.Graph()

    def operand(tensor):
        node = graph.placeholder("x")
        node.meta["type"] = TensorType(tensor.dtype, tuple(tensor.shape))
        return node

    indices = [None if each is None else torch.zeros(each, dtype=INDEX) for each in index_shapes]
    args = (torch.zeros(2, 1, 2), indices, torch.zeros(value_shape))
    nodes = torch.fx.node.map_aggregate(args, lambda each: each if each is None else operand(each))
    put = graph.call_function(torch.ops.aten.index_put.default, nodes)
    put.meta["origin"] = Origin("index_put", "here", put.name)
    try:
        # An assignment drops the leading axes of size 1 before it calls the op.
        put.target(*args[:2], torch.zeros([*itertools.dropwhile((1).__eq__, value_shape)]))
    except (RuntimeError, IndexError):
        with pytest.raises(PorosError, match="do not fit"):
            list(shape_checks(graph, {}, {}))
    else:
        assert not list(shape_checks(graph, {}, {}))


def test_sizes_that_are_tried_and_fail_log_nothing(caplog, monkeypatch):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    compiled = check(
        lambda x, i: x.scatter(0, i, 1.0), (dynamic_input(FLOAT, 2), dynamic_input(INDEX, 2))
    )
    with pytest.raises(PorosError, match="the model needs"):
        compiled(torch.randn(2, 2), sample(INDEX, (2, 3)))
    assert not [record for record in caplog.records if record.name == logger.name]
