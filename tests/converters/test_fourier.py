import pytest
import torch
from torch import fft

import poros_py as poros
from poros_py.testing import check

WINDOW = torch.hann_window(32)


def batches(*shape):
    return (poros.Input(min=(1, *shape), opt=(2, *shape), max=(4, *shape)),)


@pytest.mark.slow
def test_one_axis():
    def model(x):
        z = torch.complex(x, x.flip(-1))
        return (
            *(fft.fft(x), fft.fft(z, 5, 1, "ortho"), fft.ifft(z, 12), fft.rfft(x, norm="forward")),
            *(fft.irfft(z), fft.irfft(z, 7), fft.hfft(z, 10), fft.ihfft(x, dim=1)),
        )

    check(model, batches(6, 9))


@pytest.mark.slow
def test_a_fourier_layer():
    weight = torch.randn(2, 3, 3, 3, dtype=torch.complex64)

    def model(x):
        spectrum = fft.rfft2(x)
        kept = torch.zeros(x.shape[0], 3, 8, 5, dtype=torch.complex64)
        kept[..., :3, :3] = torch.einsum("bixy,ioxy->boxy", spectrum[..., :3, :3], weight)
        return fft.irfft2(kept, s=(8, 8)), fft.fftshift(fft.fftn(x, dim=(1, 2))).real

    check(model, batches(2, 8, 8))


@pytest.mark.slow
def test_a_length_that_varies():
    tokens = poros.Input(min=(2, 2, 4), opt=(2, 7, 4), max=(2, 40, 4))
    check(
        lambda x: (fft.fftn(x, dim=(1, 2)).real, fft.rfft(x, 16, 1), fft.irfft(x, 6, 1)), (tokens,)
    )


@pytest.mark.slow
@pytest.mark.parametrize("length", [1500, 4096])
def test_a_long_transform_goes_by_its_factors(length):
    check(lambda x: (fft.rfft(x), fft.irfft(fft.rfft(x) * 1j)), (torch.randn(2, length),))


def test_a_real_transform_and_its_inverse():
    check(lambda x: (fft.rfft2(x), fft.irfft2(fft.rfft2(x) * 2j, s=(4, 5))), (torch.randn(4, 5),))


def test_a_long_prime_falls_back():
    compiled = poros.compile(lambda x: fft.rfft(x).abs(), (torch.randn(1031),))
    assert "length 1031" in compiled.report.fallbacks[0].reason


def test_weak_frequencies_survive_half_precision():
    time = torch.arange(64) * (2 * torch.pi / 64)
    x = (3 * time).cos() + 1e-4 * (9 * time).cos()
    compiled = poros.compile(lambda x: fft.rfft(x).abs(), (x,), precision="fp16", fallback=False)
    assert compiled(x)[9].item() == pytest.approx(32e-4, rel=1e-2)


def test_there_and_back():
    def model(x):
        spectrum = torch.stft(x, 32, 8, window=WINDOW, return_complex=True)
        halved = torch.istft(spectrum * 0.5, 32, 8, window=WINDOW, length=x.shape[1])
        return spectrum, halved

    check(model, batches(250))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"hop_length": 5, "win_length": 21, "window": torch.hamming_window(21), "center": True},
        {"window": torch.hamming_window(32), "center": False, "normalized": True},
        {"hop_length": 32, "window": torch.ones(32), "onesided": False},
    ],
    ids=["short window", "not centred", "both sides"],
)
def test_settings_of_the_short_time_transform(settings):
    def model(x):
        spectrum = torch.stft(x, 32, return_complex=True, **settings)
        return spectrum, torch.istft(spectrum * (1 + 1j), 32, **settings)

    check(model, (torch.randn(2, 100),))
