import pytest
import torch

import poros_py as poros
from poros_py.network import Network, Size, Tensor, Unary, registry
from poros_py.testing import check

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("scratch_registry")
RANGE = poros.Input(min=(1, 3), max=(6, 3))


def reason(model, *inputs):
    (fallback,) = poros.compile(model, inputs).report.fallbacks
    return fallback.reason


def test_a_users_converter_wins_over_a_built_in():
    calls = []

    @poros.converter(aten.relu)
    def relu(net: Network, x: Tensor) -> Tensor:
        calls.append(x.shape)
        return x.maximum(0)

    check(torch.relu, (RANGE,))
    assert calls


def test_the_raw_network_is_within_reach(opaque):
    @poros.converter(opaque.default)
    def by_hand(net: Network, x: Tensor) -> Tensor:
        negated = net.wrap(net.raw.add_unary(x.raw, Unary.NEG))
        return 1 - negated.flatten().reshape(x.shape) * 3

    check(opaque, (RANGE,))


def refuses(net: Network, x: Tensor) -> Tensor:
    raise poros.Unsupported("not on a Tuesday")


def crashes(net: Network, x: Tensor) -> Tensor:
    return x.nonesuch


def wrong_shape(net: Network, x: Tensor) -> Tensor:
    return x.slice(1, 0, 2)


def wrong_dtype(net: Network, x: Tensor) -> Tensor:
    return x > 0


def branches_on_a_size(net: Network, x: Tensor) -> Tensor:
    return x if x.shape[0] > 3 else -x


def needs_a_constant(net: Network, x: torch.Tensor) -> Tensor:
    return net.constant(x)


def invalid_layer(net: Network, x: Tensor) -> Tensor:
    return x + net.constant(torch.ones(5))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (refuses, "not on a Tuesday"),
        (crashes, "raised AttributeError"),
        (wrong_shape, "where PyTorch gives"),
        (wrong_dtype, "where PyTorch gives"),
        (branches_on_a_size, "for only some of the inputs' sizes"),
        (needs_a_constant, "x is computed, and must be a constant"),
        (invalid_layer, "TensorRT refuses"),
    ],
)
def test_a_converter_that_cannot_falls_back_with_the_reason(opaque, function, message):
    poros.converter(opaque.default)(function)
    assert message in reason(opaque, RANGE)


def test_an_argument_is_never_ignored_by_oversight():
    @torch.library.custom_op("poros_tests::shifted", mutates_args=())
    def shifted(x: torch.Tensor, by: int = 0, *, times: int = 1) -> torch.Tensor:
        return (x + by) * times

    shifted.register_fake(lambda x, by=0, *, times=1: torch.empty_like(x))
    op = torch.ops.poros_tests.shifted.default

    @poros.converter(op)
    def static(net: Network, x: Tensor, by: int) -> Tensor:
        return x + by

    assert "does not take times=2" in reason(lambda x: op(x, 1, times=2), RANGE)
    assert "must be known when the engine is built" in reason(lambda x: op(x, x.shape[0]), RANGE)

    @poros.converter(op)
    def dynamic(net: Network, x: Tensor, by: Size, *, times: int) -> Tensor:
        return (x + by) * times

    check(lambda x: op(x, x.shape[0] // 2, times=2), (RANGE,))


def test_registering_for_what_is_no_op():
    with pytest.raises(poros.PorosError, match=r"@converter\(torch.ops"):
        poros.converter(torch.relu)


@pytest.mark.parametrize("is_broken", [False, True])
def test_entry_points(tmp_path, monkeypatch, opaque, is_broken):
    module = f"acme_converters_{is_broken}"
    (tmp_path / "acme-1.0.dist-info").mkdir()
    (tmp_path / "acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    entry = f"[poros_py.converters]\nacme = {module}\n"
    (tmp_path / "acme-1.0.dist-info/entry_points.txt").write_text(entry)
    (tmp_path / f"{module}.py").write_text(
        "import nonesuch\n" * is_broken + "import torch, poros_py\n"
        "poros_py.converter(torch.ops.poros_tests.opaque)(lambda net, x: x * 3 + 1)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry.load_entry_points.cache_clear()
    if is_broken:
        with pytest.raises(poros.PorosError, match=f"{module} cannot be loaded.*nonesuch"):
            poros.compile(opaque, (RANGE,))
    else:
        check(opaque, (RANGE,))
