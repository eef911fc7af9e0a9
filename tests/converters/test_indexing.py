import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.testing import check

ROWS = torch.tensor([[0], [-1], [1]])
COLUMNS = torch.tensor([-2, 1], dtype=torch.int32)


def indexed(x, rows, columns):
    return {
        "first": x[rows],
        "last": x[..., columns],
        "adjacent": x[:, rows, columns],
        "apart": x[:, rows, :, columns],
        "beside a number": x[0, :, rows],
        "beside a new axis": x[:, rows, None, columns],
        "all": x[rows, columns, rows, columns],
        "lists": x[[0, -1], :, [-2, 1]],
        "take": x.take(rows),
        "index_select": x.index_select(-2, columns.abs() - 1),
        "gather": x.gather(1, rows.abs().expand(2, 1, 3, 2)[:, :, :2]),
        "embedding": F.embedding(rows.abs(), x[0, 0]),
    }


def test_every_form_over_a_range():
    spec = poros.Input(min=(2, 2, 2, 2), opt=(2, 3, 4, 5), max=(5, 4, 6, 7))
    check(indexed, (spec, ROWS, COLUMNS), atol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float16])
def test_every_form_in_other_dtypes(dtype):
    x = torch.randint(2**62, (2, 3, 4, 5))
    x = x if dtype == torch.int64 else (x % 3).to(dtype)
    check(indexed, (x, ROWS, COLUMNS), atol=0)


def test_a_varying_number_of_indices():
    table = torch.randn(5, 3)
    ids = poros.Input(min=(1, 1), max=(3, 6), example=torch.tensor([[4, 0, 2], [1, 3, 3]]))

    def model(ids):
        last = table[ids][torch.arange(ids.shape[0]), ids.argmax(1)]
        return F.embedding(ids, table), table[-ids], last

    check(model, (ids,), atol=0)


def test_masks_that_are_constants():
    columns, cells = torch.tensor([True, False, True, True]), torch.randn(3, 4) > 0

    def model(x):
        return x[..., columns] * 2, x[:, cells]

    check(model, (poros.Input(min=(1, 3, 4), opt=(2, 3, 4), max=(5, 3, 4)),), atol=0)


def test_a_computed_mask_falls_back():
    (fallback,) = poros.compile(lambda x: x[x < 0.5].sum(), (torch.randn(10),)).report.fallbacks
    assert "depends on a tensor's values" in fallback.reason


def test_take_along_dim_counts_from_the_end_and_broadcasts():
    x, index = poros.Input(min=(1, 4), max=(5, 4)), torch.tensor([[-1, 0, -4, 3, -2]])
    check(lambda x, index: x.take_along_dim(index, 1), (x, index), atol=0)
