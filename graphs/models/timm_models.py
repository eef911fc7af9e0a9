"""One small model of each timm family."""

import re
from typing import Any

import timm
import torch

from graphs.models.case import Case
from graphs.models.weights import cut

_SMALL = (
    "atto",
    "femto",
    "pico",
    "xxs|xx_?s|xxt",
    "nano",
    "tiny|_ti?(_|[0-9]?$)",
    "xs|small",
    "base",
)
_CHOSEN = {
    "byobnet": "repvgg_a0",
    "convmixer": "convmixer_768_32",
    "cspnet": "cspresnet50",
    "dla": "dla46_c",
    "efficientnet": "efficientnet_b0",
    "levit": "levit_128s",
    "metaformer": "caformer_s18",
    "mobilenetv3": "mobilenetv3_small_050",
    "nfnet": "nf_regnet_b0",
    "regnet": "regnety_002",
    "resnet": "resnet10t",
    "resnetv2": "resnetv2_18",
    "senet": "legacy_seresnet18",
    "sequencer": "sequencer2d_s",
    "starnet": "starnet_s050",
    "vision_transformer": "vit_tiny_patch16_224",
}
"""Where the name does not tell which is small, or the smallest lacks what marks the family."""
_OPTIONS: dict[str, dict[str, Any]] = {
    "densenet": {"block_config": (2, 2, 2, 2)},
    "deepseek_vit": {"depth": 1},
    "gemma4_vit": {"depth": 1},
    "qwen3_vit": {"depth": 1},
}


def names() -> list[str]:
    return list(timm.list_modules())


def _smallest(family: str) -> str:
    def rank(name: str) -> tuple[int, int]:
        hints = (n for n, hint in enumerate(_SMALL) if re.search(hint, name))
        return next(hints, len(_SMALL)), len(name)

    models = timm.list_models(module=family, exclude_filters="test_*")
    return _CHOSEN.get(family) or min(models, key=rank)


def cases(family: str):
    """Candidates, the smallest first. Many models take one image size only."""
    name, options = _smallest(family), {"num_classes": 10, **_OPTIONS.get(family, {})}
    usual = timm.get_pretrained_cfg(name)
    sized = [{"img_size": side} for side in (64, 128) if usual.fixed_input_size]
    for is_cut in (True, False):
        for more in [*sized, {}]:

            def make(side, more=more, is_cut=is_cut):
                model = timm.create_model(name, **options, **more)
                model = cut(model) if is_cut else model
                return Case(model, lambda batch, _: (torch.randn(batch, 3, side, side),))

            sides = more.values() or (*([] if sized else [64, 96, 84]), usual.input_size[-1])
            yield from (lambda side=side, make=make: make(side) for side in sides)
