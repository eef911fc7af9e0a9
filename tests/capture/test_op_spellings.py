import copy

import pytest
import torch
from torch.testing import assert_close

import poros_py as poros
from poros_py.testing import check


@pytest.mark.slow
def test_istft_to_the_length_of_the_input():
    def model(x):
        window = torch.hann_window(32, device=x.device)
        spectrum = torch.stft(x, 32, 8, window=window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs(), 32, 8, window=window, length=x.shape[1])

    check(model, (poros.Input(min=(2, 64), opt=(2, 250), max=(2, 400)),))


def test_narrow_from_a_start_in_a_tensor():
    x = torch.randn(3, 6)
    compiled = check(lambda x, start: x.narrow(-1, start, 2) * 2, (x, torch.tensor(1)))
    for start in (0, 4, -2, -6):
        assert_close(compiled(x, torch.tensor(start)), x.narrow(-1, start, 2) * 2)
    for start in (5, -1, -7):
        with pytest.raises(RuntimeError):
            compiled(x, torch.tensor(start))


def test_a_write_through_such_a_narrow():
    def model(x, start):
        y = x * 2
        y.narrow(0, start, 2).add_(1)
        return y

    x, start = torch.randn(6), torch.tensor(3)
    assert_close(poros.compile(model, (x, torch.tensor(1)))(x, start), model(x, start))


def test_instance_norm_that_keeps_statistics():
    norm = torch.nn.InstanceNorm1d(3, track_running_stats=True, momentum=0.3)

    def model(x):
        return norm(x), norm.running_mean + 0, norm.running_var + 0

    x, first = torch.randn(2, 3, 5), copy.deepcopy(norm.state_dict())
    compiled = check(model, (x,))
    norm.load_state_dict(first)
    for each in (x, x * 2 + 1):
        assert_close(compiled(each), model(each))


@pytest.mark.slow
def test_chunks_of_a_padded_length_have_a_plain_size():
    def model(x):
        padded = torch.nn.functional.pad(x, (0, 0, 0, (8 - x.shape[1] % 8) % 8))
        chunks = padded.reshape(x.shape[0], -1, 8, 3)
        assert type(chunks.shape[2]) is int
        chunks[:, :, 2] += chunks[:, :, :2].sum(2)
        return padded * 2, chunks.amax(2)

    compiled = check(model, (poros.Input(min=(2, 9, 3), max=(3, 40, 3)),))
    for x in (torch.randn(2, length, 3) for length in (15, 16, 17, 33)):
        assert_close(compiled(x), model(x))
