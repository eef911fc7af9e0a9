import copy

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py import backend
from poros_py.testing import assert_matches


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """The reports of the models that the backend compiles."""
    reports = []

    def compile(*args, **kwargs):
        reports.append((model := poros.compile(*args, **kwargs)).report)
        return model

    monkeypatch.setattr(backend, "compile", compile)
    torch.compiler.reset()
    with torch.no_grad():
        yield reports
    torch.compiler.reset()


def fast(model, **settings):
    return torch.compile(model, backend=backend.backend, **settings)


def whole(reports):
    return [len(report.engines) == 1 and not report.fallbacks for report in reports]


@pytest.fixture
def randn(poros_device):
    return lambda *shape: torch.randn(shape, device=poros_device)


def test_each_side_of_a_graph_break_is_an_engine(made, randn, poros_device):
    linear = nn.Linear(4, 4).to(poros_device)

    def model(x):
        y = linear(x).relu()
        return linear(y) if x.sum() > 0 else y.tanh() * 2

    compiled, x = fast(model), randn(3, 4).abs()
    assert_matches(
        [compiled(x), compiled(-x), compiled(x * 2)], [model(x), model(-x), model(x * 2)]
    )
    assert whole(made) == [True] * 3


def test_dynamic_shapes_share_an_engine_until_its_range_is_left(made, randn):
    def model(x, y):
        return (x + y).reshape(x.shape[0] * 2, -1).softmax(0) * x.shape[0]

    compiled = fast(model)
    for rows, count in [(3, 1), (5, 2), (2, 2), (32, 2), (100, 3), (7, 3)]:
        inputs = randn(rows, 4), randn(rows, 4)
        assert_matches(compiled(*inputs), model(*inputs))
        assert whole(made) == [True] * count


def test_numbers_that_vary_and_sizes_that_must_divide(randn):
    def model(x, repeats, scale):
        return x.reshape(-1, 3).repeat(repeats, 1) * scale

    compiled = fast(model, dynamic=True)
    for inputs in [(randn(6), 2, 0.5), (randn(9), 3, 1.5), (randn(6), 3, 2.5)]:
        assert_matches(compiled(*inputs), model(*inputs))


def test_changed_weights_and_other_instances_are_seen(made, randn, poros_device):
    first, second, x = (
        nn.Linear(4, 4).to(poros_device),
        nn.Linear(4, 4).to(poros_device),
        randn(2, 4),
    )
    compiled = fast(lambda model, x: model(x), options={"precision": "tf32"})
    for model in (first, second, first):
        assert_matches(compiled(model, x), model(x), max_error=2e-3)
    assert [(len(each.engines[0].inputs), each.precision) for each in made] == [(1, "tf32")] * 2
    first.load_state_dict(second.state_dict())
    assert_matches(compiled(first, x), second(x), max_error=2e-3)


def test_unfrozen_weights_are_inputs(made, randn, poros_device):
    model, x = nn.Linear(4, 4).to(poros_device), randn(2, 4)
    compiled = fast(lambda x: model(x), options={"freeze": False})
    for _ in range(2):
        model.weight.data.mul_(2)
        assert_matches(compiled(x), model(x))
    assert whole(made) == [True]


def test_writes_reach_the_models_own_buffers(randn, poros_device):
    model, x = nn.BatchNorm1d(4).to(poros_device), randn(8, 4)
    twin, compiled = copy.deepcopy(model), fast(lambda x: model(x) * 2)
    assert_matches([compiled(x), compiled(x)], [twin(x) * 2, twin(x) * 2])
    assert_matches(dict(model.state_dict()), dict(twin.state_dict()))


def test_a_view_that_is_written_to_after_a_break_stays_a_view(randn, caplog):
    def model(x):
        whole = x * 2
        part = whole[0]
        torch._dynamo.graph_break()
        part += 1
        return whole

    x = randn(2, 3)
    assert_matches(fast(model)(x), model(x))
    assert "share memory" in caplog.text


def test_training_is_an_error_and_not_a_missing_gradient(randn, poros_device):
    model, x = nn.Linear(4, 4).to(poros_device), randn(2, 4)
    with torch.enable_grad():
        result = fast(lambda x: model(x))(x)
        assert_matches(result, model(x))
        with pytest.raises(poros.PorosError, match="for inference"):
            result.sum().backward()


def test_an_unknown_option_is_named(randn):
    with pytest.raises(Exception, match="no option 'fp16'"):
        fast(lambda x: x + 1, options={"fp16": True})(randn(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"tolerance": 3}, "tolerance is 3"),
        ({"executor": "cpu"}, "executor is 'cpu'"),
        ({"torch_ops": ["no_such_op"]}, "which is no op"),
        ({"ladder": "no"}, "ladder is 'no'"),
        ({"freeze": "no"}, "freeze is 'no'"),
        ({"precision": "auto", "verify": False}, "needs verification"),
    ],
)
def test_a_bad_value_of_an_option_raises(randn, options, message):
    with pytest.raises(Exception, match=f"PorosError: .*{message}"):
        fast(lambda x: x + 1, options=options)(randn(2))


def test_a_result_may_be_written_to_while_gradients_are_on(randn, poros_device):
    linear, x = nn.Linear(4, 4).to(poros_device), randn(2, 4)

    def model(x):
        y = linear(x)
        torch._dynamo.graph_break()
        return y.relu_() * 2

    with torch.enable_grad():
        assert_matches(fast(model)(x).add_(1), model(x) + 1)
