"""A model's own checks of values are compiled, and made on each call."""

import pytest
import torch
from torch.distributions import Categorical, Distribution, Normal
from torch.testing import assert_close

import poros_py as poros

ROWS = poros.Input(min=(2, 3), max=(5, 3), example=torch.rand(4, 3))
# pytest would rewrite an `assert` in this file.
exec("def asserts(x):\n  assert x.max() < 9 and x.min() >= 0, 'bad'\n  return x * 2")


def raises(x):
    if (x < 0).any():
        raise ValueError(f"{x.shape} has negative values")
    return x.sqrt() + 1


def raises_otherwise(x):
    if x.isfinite().all() & (x.min() >= 0):
        return x.sqrt() + 1
    raise ValueError("negative values")


def counts(x):
    if not (x < 0).sum().item() < x.shape[0]:
        raise ValueError("too many negative values")
    return x * 2


@pytest.mark.parametrize(
    "model",
    [
        raises,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (globals()["asserts"], raises_otherwise, counts)
        ),
    ],
)
def test_a_check_is_made_on_each_call(model):
    compiled = poros.compile(model, (ROWS,), fallback=False)
    assert_close(compiled(x := torch.rand(3, 3)), model(x))
    with pytest.raises(poros.PorosError, match="an assertion failed"):
        compiled(-x)


def test_a_branch_that_may_not_raise_is_still_refused():
    def model(x, strict=False):
        if (x < 0).any():
            if strict:
                raise ValueError("negative values")
            x = x.abs()
        return x.sqrt()

    with pytest.raises(poros.PorosError, match="cannot be captured"):
        poros.compile(model, (torch.rand(3),))


def test_a_check_of_a_python_float_is_refused_and_not_dropped():
    def model(x):
        if x.min().item() < 0:
            raise ValueError("negative values")
        return x * 2

    with pytest.raises(poros.PorosError, match="cannot be captured"):
        poros.compile(model, (torch.rand(3),))


@pytest.mark.slow
def test_a_check_of_how_many_a_mask_picks_needs_no_fallback():
    def model(x, features):
        mask = (x[:, :1] > 0).expand_as(x)
        torch._check(x[mask].numel() == features.numel())
        return x.masked_scatter(mask, features)

    x, features = torch.tensor([[1.0, 2], [-1, 3], [4, 5]]), torch.randn(2, 2)
    compiled = poros.compile(model, (x, features), fallback=False)
    assert_close(compiled(x.roll(1, 0), features), model(x.roll(1, 0), features))
    with pytest.raises(poros.PorosError, match="an assertion failed"):
        compiled(x.abs(), features)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [torch.zeros(4, 3), ROWS], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "count",
    [lambda x: (x[:, 0] >= 0).sum().item(), lambda x: x[x[:, 0] >= 0].shape[0]],
    ids=["item", "size"],
)
def test_a_check_that_fixes_a_number_is_still_made(rows, count):
    def model(x):
        torch._check(count(x) == x.shape[0])
        return x * 2

    compiled = poros.compile(model, (rows,))
    assert_close(compiled(x := torch.rand(4, 3)), x * 2)
    with pytest.raises(poros.PorosError, match="an assertion failed"):
        compiled(-x)


def test_a_check_in_a_model_that_is_traced_twice():
    def model(x):
        with torch.enable_grad():
            return raises(x)

    compiled = poros.compile(model, (ROWS,), fallback=False)
    assert_close(compiled(x := torch.rand(3, 3)), model(x))
    with pytest.raises(poros.PorosError, match="an assertion failed"):
        compiled(-x)


def test_distributions_check_their_parameters_and_samples(monkeypatch):
    # Dynamo's first use in a process turns these checks off, for eager calls too.
    monkeypatch.setattr(Distribution, "_validate_args", True)

    def policy(x):
        spread, choice = Normal(x.tanh(), x), Categorical(logits=x)
        return spread.log_prob(x * 2), choice.entropy(), choice.log_prob(x.argmax(1))

    compiled = poros.compile(policy, (ROWS,), fallback=False)
    assert_close(compiled(x := torch.rand(3, 3) + 0.1), policy(x))
    with pytest.raises(poros.PorosError, match=r"an assertion failed.*Normal\(x.tanh"):
        compiled(-x)
