"""Whole networks, with weights and inputs that give outputs of ordinary size."""

import torch
import torch.nn.functional as F
from torch import nn


def calibrated(model, *inputs):
    """Untrained batch norms would shrink the outputs to nothing, which any tolerance passes."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
            # Centred on a ReLU's kink, each layer amplifies rounding errors, PyTorch's own too.
            nn.init.uniform_(module.bias, 0.5, 1.5)
        if getattr(module, "layer_scale", None) is not None:
            nn.init.constant_(module.layer_scale, 0.3)
    with torch.no_grad():
        model(*inputs)
    return model.eval()


def block(conv, norm, inputs, outputs, activation, **options):
    options = {"kernel_size": 3, "padding": 1, **options}
    return nn.Sequential(conv(inputs, outputs, **options), norm(outputs), activation)


class UNet3d(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()

        def stage(inputs, outputs):
            return nn.Sequential(
                block(nn.Conv3d, nn.InstanceNorm3d, inputs, outputs, nn.LeakyReLU(inplace=True)),
                block(nn.Conv3d, nn.BatchNorm3d, outputs, outputs, nn.ReLU(inplace=True)),
            )

        self.down = nn.ModuleList(map(stage, (1, *widths), widths))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * n, n, 2, stride=2) for n in widths[-2::-1])
        self.merge = nn.ModuleList(stage(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, volume):
        skips = [self.down[0](volume)]
        for stage in self.down[1:]:
            skips.append(stage(F.max_pool3d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.head(x)


class Detector(nn.Module):
    """A YOLO-style network: split blocks, pyramid pooling, a top-down neck and box decoding."""

    def __init__(self, classes=8, anchors=3):
        super().__init__()

        def conv(inputs, outputs, **options):
            return block(nn.Conv2d, nn.BatchNorm2d, inputs, outputs, nn.SiLU(True), **options)

        self.stem = nn.Sequential(*(conv(a, b, stride=2) for a, b in [(3, 16), (16, 32), (32, 64)]))
        self.inner, self.deeper = conv(32, 32), conv(96, 64, stride=2)
        self.pooled, self.neck = conv(192, 64), conv(160, 64)
        self.heads = nn.ModuleList(nn.Conv2d(64, anchors * (classes + 5), 1) for _ in range(2))
        self.register_buffer("anchors", torch.rand(2, 1, anchors, 1, 1, 2) * 40 + 10)

    def forward(self, image):
        first, second = self.stem(image).chunk(2, 1)
        fine = torch.cat([first, second, second + self.inner(second)], 1)
        levels = [self.deeper(fine)]
        levels += [F.max_pool2d(levels[0], size, 1, size // 2) for size in (5, 9)]
        coarse = self.pooled(torch.cat(levels, 1))
        fine = self.neck(torch.cat([F.interpolate(coarse, scale_factor=2.0), fine], 1))
        boxes = [self.decode(x, level) for level, x in enumerate((fine, coarse))]
        found = torch.cat(boxes, 1)
        return found[..., :4], found[..., 4:5] * found[..., 5:]

    def decode(self, features, level):
        batch, _, height, width = features.shape
        raw = self.heads[level](features).view(batch, self.anchors.shape[2], -1, height, width)
        y = raw.permute(0, 1, 3, 4, 2).contiguous().sigmoid()
        rows, columns = (torch.arange(n, device=y.device) for n in (height, width))
        grid = torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1)
        y[..., :2] = (y[..., :2] * 2 - 0.5 + grid) * 2 ** (3 + level)
        y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * self.anchors[level]
        return y.flatten(1, 3)
