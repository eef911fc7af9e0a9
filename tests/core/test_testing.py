import pytest
import torch

import poros_py as poros
from poros_py.network import Activation, Network, Tensor
from poros_py.simulator import Simulation
from poros_py.testing import assert_matches, check, plugin

X = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
NAN, INF = torch.nan, torch.inf


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (X.flatten(), X, r"shape \(4,\), not \(2, 2\)"),
        (X.half(), X, "dtype float16, not float32"),
        (X + torch.tensor([[0, 0.1], [0.5, 0]]), X, r"2 of 4 .* at \[1, 0\], is 3.5, not 3"),
        (torch.tensor([1, NAN]), torch.tensor([NAN, 1]), "NaN in 2 of 2"),
        (torch.tensor([INF]), torch.tensor([-INF]), "infinite"),
        (torch.tensor([INF, 2]), torch.tensor([INF, 1]), "is 2, not 1"),
        (torch.tensor([2**53 + 1]), torch.tensor([2**53]), "9007199254740993, not"),
        (torch.tensor(True), torch.tensor(False), "is True, not False"),
        (X * 1e-12, X * 2e-12, "differs"),
        ((X,), X, "nested"),
        ([X], (X,), "nested"),
        ({"a": X}, {"b": X}, "nested"),
        ({"a": [X, 3]}, {"a": [X, 4]}, r"output\['a'\]\[1\] is 3, not 4"),
        (torch.tensor(3), 3, "is a Tensor, not a int"),
    ],
)
def test_the_comparison_says_what_differs(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_matches(actual, expected)


def test_each_tolerance():
    special = torch.tensor([NAN, INF, -INF, 0.0])
    assert_matches(special, special.numpy(), atol=0)
    off = X + torch.tensor([[0.03, 0], [0, 0]])
    for name, enough in {
        "atol": 0.031,
        "rtol": 0.031,
        "max_error": 0.008,
        "relative_l2": 0.006,
    }.items():
        assert_matches(off, X, **{name: enough})
        with pytest.raises(AssertionError):
            assert_matches(off, X, **{name: enough * 0.8})


def test_a_deliberately_wrong_converter_is_caught(scratch_registry):
    @poros.converter(torch.ops.aten.leaky_relu.default)
    def ignores_its_slope(net: Network, x: Tensor, negative_slope: float = 0.01) -> Tensor:
        return net.activation(x, Activation.LEAKY_RELU, alpha=0.01)

    x = torch.randn(4, 8)
    check(torch.nn.LeakyReLU(), (x,))
    with pytest.raises(AssertionError, match=r"differs in \d+ of 32 .*aten.leaky_relu"):
        check(torch.nn.LeakyReLU(0.011), (x,))


def test_check_fails_on_a_fallback(opaque):
    with pytest.raises(AssertionError, match=r"opaque.*no converter"):
        check(lambda x: opaque(x.relu()), (X,))


def test_check_fails_without_an_engine():
    with pytest.raises(AssertionError, match="no engine was built"):
        check(lambda x: (x, torch.ones(2) + 1), (X,))


def test_check_holds_a_second_oracle():
    check(torch.neg, (X,), expected=-X.numpy())
    with pytest.raises(AssertionError, match="4 of 4"):
        check(torch.neg, (X,), expected=X)


@pytest.mark.poros_gpu
def test_check_fails_if_the_simulator_and_the_engine_disagree(monkeypatch):
    monkeypatch.setattr(Simulation, "__call__", lambda self, inputs: list(inputs))
    with pytest.raises(AssertionError, match="the simulator disagrees with the engine"):
        check(torch.neg, (X,))


SUITE = """
import pytest, torch
from poros_py.testing import check

def test_relu(poros_device):
    assert check(torch.relu, (torch.randn(3),)).report.executor == "simulator"
    assert poros_device == "cpu"

@pytest.mark.poros_gpu
def test_real():
    assert False
"""


@pytest.fixture
def run_suite(pytester, monkeypatch):
    pytester.makepyfile(SUITE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return lambda executor: pytester.runpytest(
        "-p", plugin.__name__, f"--poros-executor={executor}"
    )


def test_the_option_chooses_the_simulator(run_suite):
    run_suite("simulator").assert_outcomes(passed=1, deselected=1)


def test_asking_for_a_missing_gpu_fails_and_never_skips(run_suite):
    result = run_suite("gpu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*the GPU was asked for*"])


def test_workers_spread_over_the_gpus(run_suite, monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    for worker in ("gw1", "gw6"):
        monkeypatch.setenv("PYTEST_XDIST_WORKER", worker)
        run_suite("simulator")
    assert chosen == [1, 2]
