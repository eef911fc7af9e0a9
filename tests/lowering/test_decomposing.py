import torch
from torch.testing import assert_close

import poros_py as poros
from poros_py.network import registry
from poros_py.testing import check


@torch.library.custom_op("poros_tests::sum_of_four", mutates_args=())
def sum_of_four(x: torch.Tensor) -> torch.Tensor:
    return x[:4].sum()


sum_of_four.register_fake(lambda x: x.new_empty(()))


def test_a_trace_whose_inner_shapes_hold_for_part_of_the_range(monkeypatch):
    op = torch.ops.poros_tests.sum_of_four.default
    monkeypatch.setitem(registry._decompositions, op, lambda x: x[:4].sum())
    compiled = poros.compile(op, (poros.Input(min=(2,), opt=(3,), max=(9,)),), verify=False)
    assert_close(compiled(torch.ones(9)), torch.tensor(4.0))


@torch.library.custom_op("poros_tests::doubled_and_one", mutates_args=())
def doubled_and_one(x: torch.Tensor) -> tuple[torch.Tensor, int]:
    return x * 2, 1


doubled_and_one.register_fake(lambda x: (torch.empty_like(x), 1))


def test_a_guarded_decomposition_that_also_returns_a_number(monkeypatch):
    op = torch.ops.poros_tests.doubled_and_one.default
    monkeypatch.setitem(
        registry._decompositions, op, lambda x: (x * 2 if x.numel() < 5 else x + x, 1)
    )
    check(lambda x: op(x)[0], (poros.Input(min=(2,), opt=(3,), max=(9,)),))


def test_a_squeeze_of_a_size_that_may_be_one():
    x = poros.Input(min=(1, 1), max=(3, 1))
    check(lambda x: torch.tensordot(x, x.cos(), ([0], [0])), (x,))
