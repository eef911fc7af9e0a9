"""A matmul after attention, on which TensorRT-RTX 1.6 shows ROW_ORDER_MISPLACED."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 128


def blocks(rows, weight):
    return rows.reshape(-1, 4, 32).transpose(0, 1) @ weight.view(4, 32, WIDTH)


class Attended(nn.Module):
    """Two heads of attention and an MLP, whose result `head` multiplies with a weight."""

    def __init__(self, head=blocks):
        super().__init__()
        self.head, self.weight = head, nn.Parameter(torch.randn(WIDTH, WIDTH) / 8)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        for layer in self.layers:  # Flat attention would make all rows alike.
            nn.init.normal_(layer.weight, std=1.5 / WIDTH**0.5)
        self.eval()

    def forward(self, x):
        *projections, out, up = self.layers
        heads = [each(x).unflatten(-1, (2, 64)).transpose(1, 2) for each in projections]
        attended = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.head(F.gelu(up(out(attended))), self.weight)
