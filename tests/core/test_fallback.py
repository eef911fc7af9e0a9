import json

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.network.binding import ContextFactory
from poros_py.testing import assert_matches

aten = torch.ops.aten


def ops(compiled):
    return [fallback.op for fallback in compiled.report.fallbacks]


def test_the_report_gives_the_op_the_reason_and_the_line(opaque):
    first, second = nn.Linear(4, 4), nn.Linear(4, 2)

    def model(x):
        hidden = opaque(first(x))  # [bold]no markup[/bold]
        return second(hidden)

    compiled = poros.compile(model, (poros.Input(min=(1, 4), max=(9, 4)),))
    (fallback,) = compiled.report.fallbacks
    assert (fallback.op, fallback.reason) == ("poros_tests.opaque.default", "it has no converter")
    assert fallback.source.startswith(f"{__file__}:{model.__code__.co_firstlineno + 1}: hidden =")
    assert len(compiled.report.engines) == 2
    assert "[bold]" in str(compiled.report)
    assert json.loads(json.dumps(compiled.report.to_dict()))["fallbacks"][0]["op"] == fallback.op
    x = torch.randn(5, 4)
    assert_matches(compiled(x), model(x))


def test_without_fallback_every_op_is_listed(opaque):
    with pytest.raises(poros.PorosError, match=r"(?s)opaque.*test_fallback.py.*linalg_inv"):
        poros.compile(lambda x: torch.linalg.inv(opaque(x)), (torch.eye(3),), fallback=False)


@pytest.mark.parametrize("op", [aten.relu, aten.relu.default, "aten.relu", "aten::relu", "relu"])
def test_torch_ops_however_they_are_named(op):
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True))
    compiled = poros.compile(model, (torch.randn(2, 3),), torch_ops=[op], fallback=False)
    assert ops(compiled) == ["aten.relu.default"]
    assert compiled.report.fallbacks[0].source == "layer 1"


def test_independent_fallbacks_do_not_multiply_engines(opaque):
    def model(x):
        return sum((opaque(x * scale) @ x.T).tanh() for scale in range(1, 6))

    assert len(poros.compile(model, (torch.randn(3, 3),)).report.engines) == 2


def test_a_tiny_engine_between_pytorch_ops_is_dropped(opaque):
    compiled = poros.compile(lambda x: opaque(opaque(x).relu()), (torch.randn(4),))
    assert not compiled.report.engines
    assert "this small" in compiled.report.fallbacks[1].reason


def test_a_later_engine_gets_sizes_that_its_inputs_lack(opaque):
    def model(x):
        pooled = opaque(x.sum((0, 1)))
        return pooled.expand(x.shape[0] + 1, 2 * x.shape[1], 3).cumsum(1) / x.shape[1]

    compiled = poros.compile(model, (poros.Input(min=(1, 1, 3), max=(4, 9, 3)),))
    assert ops(compiled) == ["poros_tests.opaque.default"]
    x = torch.randn(3, 5, 3)
    assert_matches(compiled(x), model(x))


def test_a_fallback_does_not_rely_on_a_layout(opaque):
    def model(x):
        return opaque(x.T * 2).T.view(-1)

    compiled = poros.compile(model, (torch.randn(3, 4),), torch_ops=["reshape", "numpy_T"])
    x = torch.randn(3, 4)
    assert_matches(compiled(x), model(x))


def test_random_ops_draw_as_the_model_does():
    def model(x):
        return (torch.rand_like(x * 2) + x).tanh() + torch.randn(3, device=x.device)

    x = torch.randn(2, 3)
    compiled = poros.compile(model, (x,), executor="simulator")
    assert ["random" in fallback.reason for fallback in compiled.report.fallbacks] == [True] * 2
    torch.manual_seed(1)
    expected = model(x)
    torch.manual_seed(1)
    assert_matches(compiled(x), expected)


def test_a_failure_to_build_is_narrowed_down_to_the_op(built):
    built.refuses = lambda network: any(each.name.startswith("tanh") for each in network.layers)
    layers = [nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid()]
    compiled = poros.compile(nn.Sequential(*layers), (torch.randn(2, 4),))
    assert ops(compiled) == ["aten.tanh.default"]
    assert "no kernel" in compiled.report.fallbacks[0].reason
    assert len(compiled.report.engines) == 2


@pytest.mark.poros_gpu
def test_a_failure_to_create_a_context_falls_back(monkeypatch):
    monkeypatch.setattr(ContextFactory, "create", lambda *_, **__: None)
    compiled = poros.compile(torch.tanh, (torch.randn(3),))
    assert "fails to create its context" in compiled.report.fallbacks[0].reason


def test_a_long_graph_becomes_several_engines(monkeypatch):
    def model(x):
        for _ in range(4):
            first, second = (x.sin() * x.shape[0]).chunk(2, 1)
            x = torch.cat([second, first], 1) + x
        return x

    monkeypatch.setattr("poros_py.lowering.partition.MAX_NODES", 4)
    compiled = poros.testing.check(model, (poros.Input(min=(1, 4), max=(3, 4)),))
    assert len(compiled.report.engines) == 7
