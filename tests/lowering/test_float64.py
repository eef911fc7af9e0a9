import torch

import poros_py as poros
from poros_py.testing import check

EDGES = [0.0, -0.0, 1.0, -0.1, 3.4e38, 1.2e-38, 1e-42, torch.inf, -torch.inf]


def test_a_widened_result_has_every_bit():
    x = torch.tensor([*EDGES, torch.nan])
    result = check(lambda x: x.double(), (x,), atol=0)(x).cpu()
    assert torch.equal(result[:-1].view(torch.int64), x[:-1].double().view(torch.int64))


def test_there_and_back_and_filled_results():
    def model(x):
        return x.double().float() + 1, torch.full_like(x, 0.1, dtype=torch.float64)

    check(model, (poros.Input(min=(1, 3), max=(4, 3)),), atol=0)


def test_arithmetic_is_never_narrowed():
    def model(x):
        return ((x.relu().double() + 1e10) - 1e10).float()

    x = torch.rand(4)
    compiled = poros.compile(model, (x,))
    assert all("float64" in each.reason for each in compiled.report.fallbacks)
    assert torch.equal(compiled(x), model(x))
