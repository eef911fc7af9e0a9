"""One small Llama layer, on which TensorRT-RTX 1.6 shows READS_UNWRITTEN_MEMORY."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn

from poros_py import Input
from poros_py.network import float32


def let_matmuls_merge(monkeypatch):
    """Leaves out the workaround, so that the matmuls of one operand read one tensor."""
    joined = float32._joined

    def anew(x, *rest):
        x.net.split_operands.clear()
        return joined(x, *rest)

    monkeypatch.setattr(float32, "_joined", anew)


def prompt(batch, length):
    """Tokens, their mask and their positions."""
    ids = torch.randint(1, 64, (batch, length))
    return ids, torch.ones_like(ids), torch.arange(length).repeat(batch, 1)


def prompts():
    return itertools.starmap(prompt, itertools.product(range(1, 5), range(2, 17)))


RANGES = tuple(
    Input(min=(1, 2), opt=(2, 5), max=(4, 16), names={0: "batch", 1: "length"}, example=each)
    for each in prompt(2, 5)
)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(64, 16)
        self.q, self.k, self.v, self.o, self.gate, self.up, self.head = (
            nn.Linear(16, width, bias=False) for width in (16, 8, 8, 16, 32, 32, 64)
        )
        self.down = nn.Linear(32, 16, bias=False)
        self.gains = nn.ParameterList(torch.ones(16) for _ in range(3))
        self.register_buffer("frequencies", 0.1 ** torch.arange(4.0))
        self.requires_grad_(False)

    def norm(self, x, index):
        return self.gains[index] * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt())

    def forward(self, ids, mask, positions):
        x, (batch, length) = self.embedding(ids), ids.shape
        rows = torch.arange(batch, device=ids.device)[:, None, None, None]
        places = (torch.arange(length, device=ids.device) + 0)[None, None]
        keys, queries = places[:, :, None], places[..., None]
        seen = ((keys <= queries) & mask.bool()[rows, keys]).expand(batch, -1, length, length)
        angles = self.frequencies[None, :, None].expand(batch, -1, 1) @ positions[:, None].float()
        angles = torch.cat([angles.transpose(1, 2)] * 2, -1)
        cos, sin = ((each * 1.0)[:, None] for each in (angles.cos(), angles.sin()))
        y = self.norm(x, 0)
        q, k, v = (
            each(y).reshape(batch, length, -1, 8).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        q, k = (t * cos + torch.cat([-t[..., 4:], t[..., :4]], -1) * sin for t in (q, k))
        repeated = (t[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))
        y = F.scaled_dot_product_attention(q, *repeated, seen, scale=8**-0.5)
        x = x + self.o(y.transpose(1, 2).reshape(batch, length, -1))
        y = self.norm(x, 1)
        x = x + self.down(F.silu(self.gate(y)) * self.up(y))
        return self.head(self.norm(x, 2)[:, -1:]), k, v
