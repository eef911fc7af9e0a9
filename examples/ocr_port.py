"""A PyTorch port of PP-OCRv4's recogniser, checked against the trained Paddle model.

    python -m examples.ocr_port

It copies the Paddle model's weights into the port and compares the two op by op. Then it makes a
mistake that no output shows, and finds it.
"""

import torch
from torch import nn
from torch.nn import functional as F

import poros_py as poros

# Each block's kernel size, output channels and stride, and whether it has squeeze-and-excitation.
BLOCKS = [
    (3, 32, 1, False),
    (3, 64, 1, False),
    (3, 64, 1, False),
    (3, 128, (2, 1), False),
    (3, 128, 1, False),
    (3, 240, (1, 2), False),
    *[(5, 240, 1, False)] * 4,
    (5, 480, (2, 1), True),
    (5, 480, 1, True),
    (5, 480, (2, 1), False),
    (5, 480, 1, False),
]
WIDTH, HEADS, CLASSES = 120, 8, 6625


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x * self.scale + self.bias


class Unit(nn.Sequential):
    def __init__(self, inputs, outputs, size, stride=1, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)
        self.before, self.act, self.after = Affine(), nn.Hardswish(), Affine()


class Excitation(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.reduce = nn.Linear(channels, channels // 4)
        self.act = nn.ReLU()
        self.expand = nn.Linear(channels // 4, channels)
        self.gate = nn.Hardsigmoid()

    def forward(self, x):
        gate = self.gate(self.expand(self.act(self.reduce(x.mean((2, 3))))))
        return x * gate[:, :, None, None]


class Block(nn.Sequential):
    def __init__(self, inputs, size, outputs, stride, is_excited):
        super().__init__()
        self.depthwise = Unit(inputs, inputs, size, stride, groups=inputs)
        self.excite = Excitation(inputs) if is_excited else nn.Identity()
        self.pointwise = Unit(inputs, outputs, 1)


class ConvNorm(nn.Sequential):
    def __init__(self, inputs, outputs, width=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, (1, width), padding=(0, width // 2), bias=False)
        self.norm, self.act = nn.BatchNorm2d(outputs), nn.SiLU()


class Attention(nn.Module):
    """Paddle's has one projection for all three of query, key and value, and explicit matmuls."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.heads, self.scale = HEADS, None

    def forward(self, x):
        projections = self.query(x), self.key(x), self.value(x)
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in projections)
        mixed = F.scaled_dot_product_attention(q, k, v, scale=self.scale)
        return self.out(self.merge(mixed))

    def merge(self, heads):
        return heads.transpose(1, 2).flatten(2)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.act = nn.LayerNorm(WIDTH), nn.SiLU()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(self.act(self.up(self.norm2(x))))


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16))
        channels = [16, *(block[1] for block in BLOCKS)]
        self.blocks = nn.Sequential(*map(Block, channels, *zip(*BLOCKS, strict=True)))
        self.pool = nn.AvgPool2d((3, 2))
        self.narrow = nn.Sequential(ConvNorm(480, 60, 3), ConvNorm(60, WIDTH))
        self.encoders = nn.Sequential(Encoder(), Encoder())
        self.norm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.widen = ConvNorm(WIDTH, 480)
        self.fuse = nn.Sequential(ConvNorm(960, 60, 3), ConvNorm(60, WIDTH))
        self.classify, self.softmax = nn.Linear(WIDTH, CLASSES), nn.Softmax(2)

    def forward(self, image):
        features = self.pool(self.blocks(self.stem(image)))
        context = self.norm(self.encoders(self.tokens(self.narrow(features))))
        context = self.widen(context.transpose(1, 2).unsqueeze(2))
        fused = self.fuse(self.join(features, context))
        return self.softmax(self.classify(self.tokens(fused)))

    def tokens(self, features):
        return features.flatten(2).transpose(1, 2)

    def join(self, features, context):
        return torch.cat([features, context], 1)


def main() -> None:
    from examples import ocr

    paddle_model = ocr.fetch_models() / ocr.RECOGNISER
    line = ocr.resized(ocr.to_tensor(ocr.render(ocr.LINES))[:, :, 20:72, 24:344], 48, 320)
    port = Recogniser().eval()
    print(poros.copy_weights(paddle_model, port))
    print("First divergence:", poros.diff(paddle_model, port, (line,)).first_divergence)
    port.norm.eps = 1e-5
    print("\nWith PyTorch's default eps in the last norm:")
    print(poros.diff(paddle_model, port, (line,)).first_divergence)


if __name__ == "__main__":
    main()
