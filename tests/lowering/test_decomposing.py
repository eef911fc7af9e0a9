import torch
from torch.testing import assert_close

import poros_py as poros
from poros_py.network import registry


@torch.library.custom_op("poros_tests::sum_of_four", mutates_args=())
def sum_of_four(x: torch.Tensor) -> torch.Tensor:
    return x[:4].sum()


sum_of_four.register_fake(lambda x: x.new_empty(()))


def test_a_trace_whose_inner_shapes_hold_for_part_of_the_range(monkeypatch):
    op = torch.ops.poros_tests.sum_of_four.default
    monkeypatch.setitem(registry._decompositions, op, lambda x: x[:4].sum())
    compiled = poros.compile(op, (poros.Input(min=(2,), opt=(3,), max=(9,)),), verify=False)
    assert_close(compiled(torch.ones(9)), torch.tensor(4.0))
