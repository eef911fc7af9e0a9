"""Arguments in another order, and what verification shares with the compiled model."""

import pytest
import torch

import poros_py as poros
from poros_py.graph.signature import Signature
from poros_py.network import Network, Tensor
from poros_py.testing import assert_matches

a, b, c = torch.arange(6.0).view(3, 2)


def joined(parts):
    return torch.cat(list(parts.values())) * 2


def test_a_dict_whose_order_matters():
    compiled = poros.compile(lambda outer: joined(outer[0]["in"]), ([{"in": {"a": a, "b": b}}],))
    assert_matches(compiled([{"in": {"a": b, "b": a}}]), torch.cat([b, a]) * 2)
    with pytest.raises(poros.PorosError, match=r"outer\[0\]\['in'\].*compiled for \['a', 'b'\]"):
        compiled([{"in": {"b": b, "a": a}}])


def test_keyword_arguments_whose_order_matters():
    def middle(x, **parts):
        return x + list(parts.values())[1]

    compiled = poros.compile(middle, kwargs={"x": a, "a": a, "b": b, "c": c})
    assert_matches(compiled(a=a, b=b, x=c, c=c), c + b)
    with pytest.raises(poros.PorosError, match="keyword arguments are in the order"):
        compiled(a, b=b, a=a, c=c)


def test_any_order_is_taken_where_it_does_not_matter():
    def model(parts, *, scale, **more):
        return (parts["a"] - parts["b"]) * scale + more["shift"]

    compiled = poros.compile(model, ({"a": a, "b": b},), kwargs={"scale": c, "shift": a})
    assert_matches(compiled({"b": a, "a": c}, shift=b, scale=c), (c - a) * c + b)


def test_inputs_whose_names_collide():
    def model(input1, *rest, **more):
        return input1 - rest[0][0] * more["input1_[0]"]

    inputs, more = (a, [b]), {"input1_[0]": c}
    assert_matches(poros.compile(model, inputs, kwargs=more)(*inputs, **more), a - b * c)


def test_the_oracle_does_not_share_a_mistake_of_the_signature(monkeypatch):
    arguments = Signature.arguments
    monkeypatch.setattr(Signature, "arguments", lambda s, x, *_: arguments(s, list(x)[::-1]))
    x = torch.randn(3)
    with pytest.raises(poros.PorosError, match="differs"):
        poros.compile(lambda p, q: p / q, (x, x))


@pytest.mark.parametrize("example", [torch.zeros(3), torch.tensor([0.5, 0.75, 1.5])])
def test_verification_tries_other_values(example, scratch_registry):
    @poros.converter(torch.ops.aten.tanh.default)
    def only_for_the_example(net: Network, x: Tensor) -> Tensor:
        return x * 0 + net.tensor(example.tanh())

    with pytest.raises(poros.PorosError, match=r"aten\.tanh"):
        poros.compile(torch.tanh, (example,), fallback=False)


def test_verification_tries_a_fourth_shape(scratch_registry):
    @poros.converter(torch.ops.aten.neg.default)
    def only_at_three_sizes(net: Network, x: Tensor) -> Tensor:
        return net.where(net.tensor(x.shape[0] % 10).eq(2), -x, x)

    with pytest.raises(poros.PorosError, match=r"aten\.neg"):
        poros.compile(torch.neg, (poros.Input(min=(2,), opt=(12,), max=(22,)),), fallback=False)


def test_a_cache_that_changes_the_results_of_smaller_calls():
    class Rescaling(torch.nn.Module):
        longest, table = 0, None

        def forward(self, x):
            if x.shape[0] > self.longest:
                self.longest, self.table = x.shape[0], torch.arange(x.shape[0]) / x.shape[0]
            return x * self.table[: x.shape[0]]

    with pytest.raises(poros.PorosError, match="a trace cannot see"):
        poros.compile(Rescaling(), (poros.Input(min=(2,), max=(9,)),))


@pytest.mark.slow
def test_a_max_shape_too_large_to_verify():
    inputs = [poros.Input(min=(2,), opt=(4,), max=(2**31 - 1,), names={0: "n"})] * 64
    with pytest.raises(poros.PorosError, match="lower max, or pass verify=False"):
        poros.compile(lambda *parts: parts[0].relu(), inputs)
