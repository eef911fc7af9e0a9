"""The benchmark's models, in float16 on the GPU, with random weights that give ordinary outputs."""

import torch
import torchvision.models as vision
from torch import nn

VISION = {
    "ResNet-50": (vision.resnet50, 224),
    "VGG-16": (vision.vgg16, 224),
    "MobileNetV2": (vision.mobilenet_v2, 224),
    "InceptionV3": (lambda: vision.inception_v3(init_weights=False, aux_logits=False), 299),
    "EfficientNet-B0": (vision.efficientnet_b0, 224),
    "ViT-B/16": (vision.vit_b_16, 224),
    "Swin-T": (vision.swin_t, 224),
}
NAMES = [*VISION, "BERT-base"]
TOKENS = 128


class Bert(nn.Module):
    def __init__(self):
        import transformers

        super().__init__()
        self.bert = transformers.BertModel(transformers.BertConfig())

    def forward(self, ids, mask):
        return self.bert(input_ids=ids, attention_mask=mask).last_hidden_state


def make_model(name, device="cuda"):
    torch.manual_seed(0)
    with torch.device(device):
        model = (VISION[name][0] if name in VISION else Bert)().eval().requires_grad_(False)
    if name == "ViT-B/16":
        model.heads.head.reset_parameters()  # It starts as zeros.
    for path, module in model.named_modules():
        if isinstance(module, nn.BatchNorm2d):
            _draw_statistics(module, is_last_of_branch=path.endswith("bn3"))
    if any(isinstance(module, nn.BatchNorm2d) for module in model.modules()):
        _calibrate(model, VISION[name][1])
    return model.half()


def _draw_statistics(norm, is_last_of_branch):
    # Centred on a ReLU's kink, or undamped, each block amplifies every contender's rounding errors.
    nn.init.uniform_(norm.bias, 0.5, 1.5)
    nn.init.constant_(norm.weight, 0.2 if is_last_of_branch else 0.5)


def _calibrate(model, size):
    """Untrained batch norms would shrink the outputs to nothing, which any check passes."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    # Without cuDNN, so that no contender finds its kernels already loaded.
    with torch.backends.cudnn.flags(enabled=False):
        model(torch.randn(4, 3, size, size, device=next(model.parameters()).device))
    model.eval()


def make_inputs(name, batch, device="cuda"):
    if name in VISION:
        size = VISION[name][1]
        return (torch.randn(batch, 3, size, size, dtype=torch.float16, device=device),)
    lengths = torch.randint(TOKENS // 2, TOKENS, (batch, 1), device=device)
    mask = (torch.arange(TOKENS, device=device) < lengths).long()
    return torch.randint(30_000, (batch, TOKENS), device=device), mask
