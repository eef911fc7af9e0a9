"""The smallest of each of torchvision's architectures."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torchvision.models.video import mvit

from graphs.models.case import Case
from graphs.models.weights import cut

_CLASSIFIERS = (
    *("alexnet", "convnext_tiny", "efficientnet_b0", "efficientnet_v2_s", "mnasnet0_5"),
    *("mobilenet_v2", "mobilenet_v3_small", "regnet_x_400mf", "regnet_y_400mf", "resnet18"),
    *("resnext50_32x4d", "shufflenet_v2_x0_5", "squeezenet1_1", "swin_t", "swin_v2_t", "vgg11_bn"),
    *("wide_resnet50_2", "quantized_mobilenet_v2", "quantized_resnet18"),
)
_BARE = {"weights_backbone": None}
_DETECTOR = {**_BARE, "min_size": 64, "max_size": 96}
_TWO_STAGES = {**_DETECTOR, "rpn_post_nms_top_n_test": 8, "box_detections_per_img": 4}
_ONE_STAGE = {"detections_per_img": 4, "topk_candidates": 16, "score_thresh": 0.01}


def _images(*shape: int) -> Callable[[int, int], Any]:
    return lambda batch, _: (torch.randn(batch, 3, *shape),)


def _photo(_: int, length: int) -> Any:
    """A detector takes a list, whose length is no size. The image's width varies instead."""
    return ([torch.rand(3, 64, 56 + 2 * length)],)


def _two_frames(batch: int, _: int) -> Any:
    return torch.randn(batch, 3, 128, 128), torch.randn(batch, 3, 128, 128), 2


_MODELS: dict[str, tuple[dict[str, Any], Callable[[int, int], Any]]] = {
    **dict.fromkeys(_CLASSIFIERS, ({}, _images(64, 64))),
    "densenet121": ({}, _images(32, 32)),
    "googlenet": ({"init_weights": False, "aux_logits": False}, _images(64, 64)),
    "inception_v3": ({"init_weights": False, "aux_logits": False}, _images(96, 96)),
    "maxvit_t": ({}, _images(64, 64)),
    "vit_b_32": ({"image_size": 64}, _images(64, 64)),
    **dict.fromkeys(
        ("deeplabv3_mobilenet_v3_large", "fcn_resnet50", "lraspp_mobilenet_v3_large"),
        (_BARE, _images(64, 64)),
    ),
    **dict.fromkeys(("mc3_18", "r2plus1d_18", "r3d_18", "swin3d_t"), ({}, _images(4, 32, 32))),
    "s3d": ({}, _images(16, 64, 64)),
    "mvit": ({}, _images(4, 32, 32)),
    **dict.fromkeys(("raft_large", "raft_small"), ({}, _two_frames)),
    **dict.fromkeys(
        (
            *("fasterrcnn_mobilenet_v3_large_fpn", "fasterrcnn_resnet50_fpn_v2"),
            *("keypointrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn"),
        ),
        (_TWO_STAGES, _photo),
    ),
    **dict.fromkeys(
        ("fcos_resnet50_fpn", "retinanet_resnet50_fpn"), (_DETECTOR | _ONE_STAGE, _photo)
    ),
    **dict.fromkeys(
        ("ssd300_vgg16", "ssdlite320_mobilenet_v3_large"), (_BARE | _ONE_STAGE, _photo)
    ),
}


def names() -> list[str]:
    return list(_MODELS)


def _mvit() -> torch.nn.Module:
    """Its builders fix the clip at 16 frames of 224 pixels."""
    blocks = [
        mvit.MSBlockConfig(2, 16, width, [3] * 3, [3] * 3, [1, stride, stride], [1, 2, 2])
        for width, stride in [(16, 1), (32, 2)]
    ]
    return mvit.MViT((32, 32), 4, blocks, True, False, True, True, num_classes=10)


def _maxvit() -> torch.nn.Module:
    """Its builder fixes the image at 224 pixels."""
    return torchvision.models.MaxVit((64, 64), 16, 2, [16, 32], [2, 2], 16, 0.0, num_classes=10)


def _s3d() -> torch.nn.Module:
    """Its last pooling is for 224 pixels."""
    model = torchvision.models.video.S3D(num_classes=10)
    model.avgpool.kernel_size = (2, 2, 2)
    return model


_MADE_HERE = {"maxvit_t": _maxvit, "mvit": _mvit, "s3d": _s3d}


def _case(name: str, is_cut: bool) -> Case:
    options, arguments = _MODELS[name]
    if not name.startswith("raft"):
        options = {**options, "num_classes": 3 if arguments is _photo else 10}
    make = _MADE_HERE.get(name)
    model = make() if make else torchvision.models.get_model(name, **options)
    return Case(cut(model) if is_cut else model, arguments)


def cases(name: str) -> Iterator[Callable[[], Case]]:
    return (functools.partial(_case, name, is_cut) for is_cut in (True, False))
