import pytest
import torch

import poros_py as poros
from poros_py.testing import check

TURNS = torch.polar(torch.ones(5, 4), torch.linspace(-3, 3, 20).view(5, 4))
PAIRS = poros.Input(min=(1, 5, 4, 2), opt=(2, 5, 4, 2), max=(4, 5, 4, 2))


def test_a_rotary_embedding_is_one_engine_with_nothing_around_it():
    def rotated(x):
        return torch.view_as_real(torch.view_as_complex(x) * TURNS.conj()).flatten(2)

    compiled = check(rotated, (PAIRS,))
    (executable,) = compiled._executables
    assert [step.op for step in executable.program.block.steps] == [0]


@pytest.mark.slow
def test_arithmetic():
    def model(x):
        z = torch.view_as_complex(x)
        w, r = z.flip(1), x[..., 0]
        return (
            *(z + w, z - 2j, 1 - z, -z, z + r, z * w, z * (1 - 2j), r * z, z * 3),
            *(torch.add(z, w, alpha=2), z / w, z / 2, r / z, z / (1 + 3j), z**2, z**0.3),
        )

    check(model, (PAIRS,))


@pytest.mark.slow
def test_functions():
    def model(x):
        z = torch.view_as_complex(x)
        return (
            *(z.abs(), z.angle(), z.sgn(), z.exp(), z.log(), z.sqrt(), z.conj() * z, z.real),
            *(z.imag, torch.polar(z.real.abs(), z.imag), z == z.flip(1), z.isnan(), z.bool()),
        )

    check(model, (PAIRS,))


@pytest.mark.slow
def test_moves_sums_and_products():
    def model(x):
        z = torch.view_as_complex(x)
        filled = torch.zeros_like(z)
        filled[:, :2] = z[:, 3:] * TURNS[:2]
        return (
            *(filled, torch.cat([z, z.real], 1), z.permute(2, 0, 1)[1:], z.sum(1), z.mean()),
            *(torch.where(z.real > 0, z, 1j), z @ z.mH, z @ TURNS[0], z.norm(dim=-1)),
            torch.einsum("bij,ik->bjk", z, TURNS),
        )

    check(model, (PAIRS,))


def test_a_lazy_conjugate_as_an_input():
    z = torch.randn(3, 4, dtype=torch.complex64)
    compiled = check(lambda z: z * z + 1j, (z,))
    torch.testing.assert_close(compiled(z.conj()), z.conj() * z.conj() + 1j)


def test_magnitudes_whose_squares_do_not_fit():
    z = torch.tensor([3e25 + 4e25j, 1e-30 - 2e-30j, -4 + 0j, 2j])
    check(lambda z: (z.abs(), z / z.conj(), z.sqrt(), z.reciprocal()), (z,), rtol=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_between_layers_in_half_precision(precision):
    first, last = torch.nn.Linear(8, 8), torch.nn.Linear(8, 3)

    def model(x):
        z = torch.view_as_complex(first(x).unflatten(-1, (4, 2))) * TURNS
        return last(torch.view_as_real(z).flatten(-2)), z

    check(model, (torch.randn(2, 5, 8),), precision=precision, relative_l2=2e-2)


def test_what_has_no_rule_falls_back_and_the_rest_converts():
    def model(z):
        return torch.linalg.inv(z @ z.mH + torch.eye(3)) @ z

    z = torch.randn(3, 3, dtype=torch.complex64)
    compiled = poros.compile(model, (z,))
    assert ["inv" in each.op for each in compiled.report.fallbacks] == [True]
    torch.testing.assert_close(compiled(z), model(z))


def test_complex128_falls_back():
    compiled = poros.compile(lambda z: z * z, (torch.randn(3, dtype=torch.complex128),))
    assert "complex128" in compiled.report.fallbacks[0].reason
