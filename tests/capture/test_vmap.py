"""`torch.vmap` in a forward, with which `transformers` builds some of its masks."""

import torch
from torch.testing import assert_close

import poros_py as poros


def test_a_mask_from_a_function_of_positions():
    def model(x):
        def is_near(query, key):
            return (query - key >= 0) & (query - key < 2) & (x[key, 0] > 0)

        at = torch.arange(x.shape[0])
        return torch.vmap(torch.vmap(is_near, (None, 0)), (0, None))(at, at).float() @ x

    compiled = poros.compile(model, (poros.Input(min=(2, 3), max=(20, 3)),), fallback=False)
    assert_close(compiled(x := torch.randn(7, 3)), model(x))
