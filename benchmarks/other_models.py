"""Models of the kinds that are not image classifiers or BERT, with random weights."""

import torch
import torch.nn.functional as F
from torch import nn


class Picked(nn.Module):
    """One of a model's results."""

    def __init__(self, model, key, **keywords):
        super().__init__()
        self.model, self.key, self.keywords = model, key, keywords

    def forward(self, x):
        return self.model(x, **self.keywords)[self.key]


class DiffusionBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)
            )
            for width in (inputs, outputs)
        )
        self.time = nn.Linear(320, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class UNet(nn.Module):
    """The residual blocks of a latent diffusion model, from 320 to 1,280 channels."""

    def __init__(self):
        super().__init__()
        self.time = nn.Parameter(torch.randn(1, 320))
        self.first = nn.Conv2d(4, 320, 3, padding=1)
        self.down = nn.ModuleList(map(DiffusionBlock, (320, 320, 640), (320, 640, 1280)))
        self.up = nn.ModuleList(map(DiffusionBlock, (1920, 960), (640, 320)))
        self.last = nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU(), nn.Conv2d(320, 4, 3, padding=1))

    def forward(self, x):
        maps = [self.down[0](self.first(x), self.time)]
        for block in self.down[1:]:
            maps.append(block(F.avg_pool2d(maps[-1], 2), self.time))
        x = maps.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), maps.pop()], 1), self.time)
        return self.last(x)


class SuperResolution(nn.Module):
    """16 residual blocks of 64 channels, then two pixel shuffles."""

    def __init__(self):
        super().__init__()

        def conv(inputs=64, outputs=64):
            return nn.Conv2d(inputs, outputs, 3, padding=1)

        self.first = conv(3)
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(16))
        doublings = (each for _ in range(2) for each in (conv(64, 256), nn.PixelShuffle(2)))
        self.last = nn.Sequential(*doublings, conv(64, 3))

    def forward(self, x):
        x = first = self.first(x)
        for block in self.blocks:
            x = x + block(x)
        return self.last(x + first)


def gpt2():
    from transformers import GPT2Config, GPT2Model

    return Picked(GPT2Model(GPT2Config()), "last_hidden_state", use_cache=False)


def llama():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6}
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    return Picked(LlamaModel(config), "last_hidden_state", use_cache=False)


def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    sizes = {"d_model": 512, "encoder_layers": 6, "encoder_ffn_dim": 2048}
    config = WhisperConfig(encoder_attention_heads=8, **sizes)
    return Picked(WhisperEncoder(config), "last_hidden_state")
