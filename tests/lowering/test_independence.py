"""The proof that a batch's rows are independent, against what PyTorch computes."""

import pytest
import torch
import torch.nn.functional as F

import poros_py as poros
from poros_py.capture.capturing import capture_model
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.lowering.independence import first_to_mix
from poros_py.options import Options

W, KERNEL, TABLE = torch.randn(6, 6), torch.randn(4, 4, 3), torch.randn(9, 6)
LSTM = torch.nn.LSTM(6, 3, batch_first=True).requires_grad_(False)
OVER_ROWS = torch.nn.LSTM(6, 3).requires_grad_(False)

INDEPENDENT = {
    "linear and norms": lambda x: F.group_norm(F.layer_norm(F.linear(x, W), [6]), 2).softmax(-1),
    "convolution and pool": lambda x: F.max_pool1d(F.pad(F.conv1d(x, KERNEL), (1, 1)), 2).mean(-1),
    "attention": lambda x: F.scaled_dot_product_attention(
        *[x.unflatten(2, (2, 3)).transpose(1, 2)] * 3
    ),
    "heads in the batch": lambda x: (x.reshape(-1, 2, 6) @ x.reshape(-1, 6, 2)).reshape(
        x.shape[0], 8
    ),
    "batch second": lambda x: (x.transpose(0, 1).reshape(-1, 6) @ W).reshape(4, -1, 6)[0],
    "class token": lambda x: torch.cat([W[:1].expand(x.shape[0], 1, 6), x], 1)[:, 0],
    "last token": lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
    "embedding": lambda x: F.embedding(x.argmax(-1), TABLE),
    "gather": lambda x: x.gather(2, x.argmin(2, keepdim=True)),
    "einsum": lambda x: torch.einsum("bij,bkj->ikb", x, x),
    "lstm": lambda x: LSTM(x)[0],
}
MIXING = {
    "mean": lambda x: x - x.mean(0),
    "total": lambda x: x / x.sum(),
    "softmax": lambda x: x.softmax(0),
    "running sum": lambda x: x.flip(0).cumsum(0).flip(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "sort": lambda x: x.sort(0).values,
    "batch size as a number": lambda x: x / x.shape[0],
    "last row": lambda x: x + x[-1],
    "stacked halves": lambda x: torch.cat([x, -x]),
    "repeated": lambda x: x.repeat(2, 1, 1),
    "interleaved result": lambda x: x.transpose(0, 1).reshape(-1, 6),
    "reshape that shuffles": lambda x: x.reshape(4, -1, 6).transpose(0, 1),
    "mixed orders": lambda x: x.reshape(-1, 6) + x.transpose(0, 1).reshape(-1, 6),
    "gram matrix": lambda x: (x[:, 0] @ x[:, 1].T).logsumexp(1),
    "sum in a matmul": lambda x: x[:, 0] @ (x[:, 1].T @ (x[:, 2] + 1).exp() + (x + 1).sum(0)[0]),
    "attention over rows": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3),
    "batch statistics": lambda x: F.batch_norm(x, None, None, training=True),
    "rows as positions": lambda x: F.conv1d((x + 1).permute(2, 1, 0), KERNEL, padding=1),
    "picked by value": lambda x: x[x[:, 0, 0].gt(0).long() - 1],
    "lstm backwards in rows": lambda x: OVER_ROWS(x.flip(0))[0],
}


def is_proved(function):
    given = CompileInputs.of(function, (poros.Input(min=(2, 4, 6), max=(9, 4, 6)),), None)
    variant = capture_model(given, Options.of(executor="simulator")).variants[0]
    nodes = [node for node in variant.graph.nodes if node.op == "call_function"]
    (batch,) = variant.ranges
    return first_to_mix(nodes, variant.graph.output_node().all_input_nodes, batch) is None


def ignores_more_rows(function):
    x = torch.randn(8, 4, 6)
    expected, padded = function(x[:5]), function(x)
    return torch.allclose(padded[tuple(map(slice, expected.shape))], expected, atol=1e-5)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name):
    assert ignores_more_rows(INDEPENDENT[name]) and is_proved(INDEPENDENT[name])


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_are_not(name):
    assert not ignores_more_rows(MIXING[name]) and not is_proved(MIXING[name])
