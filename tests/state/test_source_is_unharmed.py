"""After `compile` returns or raises, the source works as it did before."""

import collections
import functools
import importlib
import sys
import types

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.testing import assert_matches


def wave(n):
    return torch.arange(n).float().sin()


class Hoarder(nn.Module):
    """Keeps a table in each kind of place, and may then fail to be traced."""

    shared = None

    def __init__(self, fails):
        super().__init__()
        self.fails, self.tables, self.seen, self.listed = (
            fails,
            {},
            torch.zeros(4),
            [nn.Linear(4, 4)],
        )
        self.unbounded, self.bounded = functools.cache(wave), functools.lru_cache(2)(wave)
        self.earlier = self.unbounded(2), self.bounded(2)

    def forward(self, x, memo={}):  # noqa: B006
        import tables_of_a_test

        if type(self).shared is None:
            type(self).shared = wave(4)
        if tables_of_a_test.table is None:
            tables_of_a_test.table = wave(4)
        self.listed[0].table = self.tables.setdefault(4, wave(4))
        tables = self.unbounded(4), self.bounded(4), self.shared, tables_of_a_test.table
        y = self.seen.add_(x) + sum(tables) + memo.setdefault(id(self), wave(4)) + self.tables[4]
        return -y if self.fails and y.sum() > 0 else y


@pytest.mark.parametrize("fails", [False, True])
def test_caches_and_plain_attributes(fails, monkeypatch):
    monkeypatch.setitem(sys.modules, "tables_of_a_test", tables := types.ModuleType("tables"))
    monkeypatch.setattr(Hoarder, "shared", None)
    tables.table = None
    model, x = Hoarder(fails), torch.ones(4)
    held = model.tables
    if fails:
        with pytest.raises(poros.PorosError, match=r"torch\.cond"):
            poros.compile(model, (x,))
    else:
        assert_matches(poros.compile(model, (x,))(x), x + 6 * wave(4))
    assert model.tables is held and not held
    assert Hoarder.shared is tables.table is None and not hasattr(model.listed[0], "table")
    assert model.unbounded(2) is model.earlier[0] and model.bounded(2) is model.earlier[1]
    y = model(x)
    assert type(y) is torch.Tensor
    assert_matches(y.abs(), (x + 6 * wave(4)).abs())
    assert [len(model.bounded(n)) for n in (1, 2, 3, 4, 5, 4)] == [1, 2, 3, 4, 5, 4]


def test_a_large_tensor_that_is_written_without_any_input():
    decayed = torch.ones(2**17)

    def model(x):
        return x * decayed.mul_(0.5)[:3]

    compiled = poros.compile(model, (x := torch.randn(3),))
    assert decayed.min() == 1
    assert_matches([compiled(x), compiled(x)], [x / 2, x / 4])


@pytest.mark.slow
def test_a_norm_in_training_that_is_held_in_a_plain_list():
    norms, twin = [nn.BatchNorm1d(3)], nn.BatchNorm1d(3)
    compiled = poros.compile(lambda x: norms[0](x) + norms[0].running_mean, (torch.randn(8, 3),))
    assert not norms[0].running_mean.any() and not norms[0].num_batches_tracked
    for x in torch.randn(2, 8, 3):
        assert_matches(compiled(x), twin(x) + twin.running_mean)


def test_a_cached_random_table_is_not_drawn_on_every_call():
    table = functools.cache(lambda: torch.randn(3))

    def model(x):
        return x + table()

    with pytest.raises(poros.PorosError, match="call the model once before"):
        poros.compile(model, (x := torch.randn(3),))
    expected = model(x)
    assert_matches(poros.compile(model, (x,))(x), expected)


def test_a_model_that_seeds_pytorch():
    def model(x):
        torch.manual_seed(7)
        return x + torch.randn(3)

    with pytest.raises(poros.PorosError, match=r"seeds PyTorch at .*manual_seed\(7\)"):
        poros.compile(model, (torch.randn(3),))
    assert torch.initial_seed() == 0


def test_a_dict_that_makes_its_values_is_left_alone():
    class Lazy(collections.OrderedDict):
        def __getitem__(self, key):
            return super().__getitem__(key)()

    activations = Lazy(relu=torch.nn.ReLU)
    poros.compile(lambda x: activations["relu"](x), (torch.randn(3),))
    assert collections.OrderedDict.__getitem__(activations, "relu") is torch.nn.ReLU


def test_a_module_that_is_imported_during_a_trace_stays_imported(monkeypatch, tmp_path):
    (tmp_path / "imported_late.py").write_text("SCALE = 2")
    monkeypatch.syspath_prepend(tmp_path)
    registry = sys.modules

    def model(x):
        assert registry  # As a type checker's wrapper names it.
        return x * importlib.import_module("imported_late").SCALE

    compiled = poros.compile(model, (x := torch.randn(3),), verify=False)
    assert sys.modules.pop("imported_late").SCALE == 2
    assert_matches(compiled(x), x * 2)
