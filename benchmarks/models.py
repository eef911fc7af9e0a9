"""The benchmark's models, in float16 on the GPU, with random weights that give ordinary outputs."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torchvision.models as vision
from torch import nn

from benchmarks import other_models as others

TOKENS = 128
_NORMS = (nn.BatchNorm2d, nn.BatchNorm3d)


class Model(NamedTuple):
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    """Of one sample. With one axis, it is a text."""
    batches: tuple[int, ...] = (1, 32)


class Bert(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig())

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state


def _deeplab():
    return others.Picked(vision.segmentation.deeplabv3_resnet50(weights_backbone=None), "out")


def _inception():
    return vision.inception_v3(init_weights=False, aux_logits=False)


_IMAGE = (3, 224, 224)
CLASSIFIERS = {
    "ResNet-50": Model(vision.resnet50, _IMAGE),
    "VGG-16": Model(vision.vgg16, _IMAGE),
    "MobileNetV2": Model(vision.mobilenet_v2, _IMAGE),
    "InceptionV3": Model(_inception, (3, 299, 299)),
    "EfficientNet-B0": Model(vision.efficientnet_b0, _IMAGE),
    "ViT-B/16": Model(vision.vit_b_16, _IMAGE),
    "Swin-T": Model(vision.swin_t, _IMAGE),
    "BERT-base": Model(Bert, (TOKENS,)),
}
OTHERS = {
    "3-D ResNet-18": Model(vision.video.r3d_18, (3, 16, 112, 112), (4,)),
    "Diffusion U-Net": Model(others.UNet, (4, 64, 64), (2,)),
    "ConvNeXt-T": Model(lambda: vision.convnext_tiny(layer_scale=0.2), _IMAGE),
    "GPT-2 at 512 tokens": Model(others.gpt2, (512,), (8,)),
    "Six Llama layers at 1,024 tokens": Model(others.llama, (1024,), (1,)),
    "Whisper-base encoder": Model(others.whisper_encoder, (80, 3000), (4,)),
    "DeepLabV3": Model(_deeplab, (3, 512, 512), (4,)),
    "Super-resolution": Model(others.SuperResolution, (3, 256, 256), (1,)),
}
MODELS = CLASSIFIERS | OTHERS


def make_model(name, device="cuda"):
    torch.manual_seed(0)
    with torch.device(device):
        model = MODELS[name].make().eval().requires_grad_(False)
    if name == "ViT-B/16":
        model.heads.head.reset_parameters()  # It starts as zeros.
    for path, module in model.named_modules():
        if isinstance(module, _NORMS):
            _draw_statistics(module, is_last_of_branch=path.endswith("bn3"))
    if any(isinstance(module, _NORMS) for module in model.modules()):
        _calibrate(model, MODELS[name].shape)
    return model.half()


def _draw_statistics(norm, is_last_of_branch):
    # Centred on a ReLU's kink, or undamped, each block amplifies every contender's rounding errors.
    nn.init.uniform_(norm.bias, 0.5, 1.5)
    nn.init.constant_(norm.weight, 0.2 if is_last_of_branch else 0.5)


def _calibrate(model, shape):
    """Untrained batch norms would shrink the outputs to nothing, which any check passes."""
    for module in model.modules():
        if isinstance(module, _NORMS):
            module.train().momentum = 1.0
    # Without cuDNN, so that no contender finds its kernels already loaded.
    with torch.backends.cudnn.flags(enabled=False):
        model(torch.randn(4, *shape, device=next(model.parameters()).device))
    for module in model.eval().modules():
        if isinstance(module, _NORMS):
            # Noise has much the same global average each time, so a norm of it magnifies rounding.
            module.running_var.clamp_(min=module.running_mean.square() / 10)


def make_inputs(name, batch, device="cuda", length=None):
    shape = MODELS[name].shape
    if len(shape) > 1:
        return (torch.randn(batch, *shape, dtype=torch.float16, device=device),)
    length = length or shape[0]
    ids = torch.randint(30_000, (batch, length), device=device)
    if MODELS[name].make is not Bert:
        return (ids,)
    lengths = torch.randint(length // 2, length, (batch, 1), device=device)
    return ids, (torch.arange(length, device=device) < lengths).long()
