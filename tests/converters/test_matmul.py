import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py import Input
from poros_py.testing import check


def every_rank(a, b):
    """`a` is [2, 3, n, k] and `b` is [3, k, m]."""
    lefts, rights = (a, a[0, 0], a[0, 0, 0]), (b, b[0], b[0, :, 0])
    linears = [F.linear(left, b[0].T, b[0, 0]) for left in lefts]
    return [left @ right for left in lefts for right in rights], linears


def test_float32_is_exact_in_every_rank():
    check(every_rank, (torch.randn(2, 3, 5, 64), torch.randn(3, 64, 4)))


def test_varying_sizes():
    a = Input(min=(2, 3, 1, 1), max=(2, 3, 6, 9), names={3: "inner"})
    check(every_rank, (a, Input(min=(3, 1, 1), max=(3, 9, 5), names={1: "inner"})))


def test_integers_are_exact():
    check(every_rank, (torch.randint(2**30, (2, 3, 2, 4)), torch.randint(2**29, (3, 4, 2))))


def test_a_large_integer_product_falls_back():
    x = torch.randint(9, (512, 512))
    (fallback,) = poros.compile(lambda x: x @ x, (x,), verify=False).report.fallbacks
    assert "no integer matmul" in fallback.reason


def test_scaled_sums():
    def sums(x, a, b):
        return (
            torch.baddbmm(x, a, b, beta=0.5, alpha=-2),
            torch.addbmm(x, a, b, alpha=3),
            torch.addmm(x, a[0], b[0], beta=0),
            torch.addmv(x[0], b[0].T, a[0, 0], beta=2),
        )

    check(sums, (torch.tensor([[1.0, torch.nan]]), torch.randn(2, 3, 4), torch.randn(2, 4, 2)))


def test_a_half_product_is_scaled_before_it_overflows():
    a = torch.full((1, 2, 64), 100.0, dtype=torch.float16)
    check(lambda a: torch.baddbmm(a[..., :1], a, a.mT, alpha=0.01), (a,))


EQUATIONS = [
    ("bij,bjk->bik", (2, 3, 4), (2, 4, 5)),
    ("bhqd, bhkd -> bqhk", (2, 3, 4, 5), (2, 1, 6, 5)),
    ("ij,jk", (3, 1), (4, 2)),
    ("bA", (2, 3)),
    ("iij->ji", (3, 3, 2)),
    ("ijii", (2, 3, 2, 2)),
    ("i...j,...j->...i", (2, 3, 1, 4), (5, 4)),
    ("...i->i", (2, 3, 4)),
    ("i,j,->ji", (2,), (3,), ()),
    ("ab,bcd,de,b->ea", (2, 3), (3, 2, 4), (4, 5), (3,)),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_einsum(dtype):
    def einsums(operands):
        return [
            torch.einsum(case[0], *each) for case, each in zip(EQUATIONS, operands, strict=True)
        ]

    operands = [[(9 * torch.randn(shape)).to(dtype) for shape in case[1:]] for case in EQUATIONS]
    check(einsums, (operands,))


def test_composites_over_varying_sizes():
    weight = torch.randn(3, 4, 4)

    def composites(x):
        return (
            torch.einsum("bid,bjd->bij", x, x),
            torch.einsum("bid,bie->de", x, x),
            torch.tensordot(x, weight, ([2], [1])),
            F.bilinear(x, x + 1, weight, weight[:, 0, 0]),
            torch.cdist(x, x + 1),
            torch.cdist(x, weight[0], 1),
            torch.outer(x[0, :, 0], x[:, 0, 0]),
        )

    check(composites, (Input(min=(1, 1, 4), max=(3, 30, 4)),))


def test_a_sum_of_no_terms():
    a, b = Input(min=(1, 0), max=(5, 0)), Input(min=(0, 1), max=(0, 4))
    product = poros.compile(torch.mm, (a, b))(torch.empty(2, 0), torch.empty(0, 3))
    assert product.equal(torch.zeros(2, 3))
