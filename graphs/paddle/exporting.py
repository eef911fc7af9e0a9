"""Exports real architectures, with calibrated random weights, for `exported.py` to test.

Run `python -m graphs.paddle.exporting FOLDER NAME [CONFIGS]`. A detector needs PaddleDetection's
source at 666f597 on the path, and its `configs` folder as CONFIGS; for PP-YOLOE+, `paddledet` 2.6.0
will do. A segmenter needs `paddleseg` 2.8.0. Export with NumPy 1, which PaddleDetection requires.
No weights are loaded, and nothing is downloaded.
"""

import re
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

from graphs.paddle.exported import images
from graphs.paddle.vision import seeded

# The configuration, the image's size if it is fixed, and the mean and deviation of each head's
# output. A low mean puts most class scores under NMS's threshold, as training does.
DETECTORS = {
    "ppyoloe_plus_s": ("ppyoloe/ppyoloe_plus_crn_s_80e_coco", 640, {"pred_cls": (-9, 1.7)}),
    "faster_rcnn_r34_fpn": (
        "faster_rcnn/faster_rcnn_r34_fpn_1x_coco",
        None,
        {"rpn_rois_delta": (0, 0.2), "bbox_score": (0, 1.2)},
    ),
    "picodet_s": ("picodet/picodet_s_320_coco_lcnet", 320, {"head_cls": (-12, 1.7)}),
    "rtdetr_r18": (
        "rtdetr/rtdetr_r18vd_6x_coco",
        640,
        # Each layer samples where the last moved its boxes, so larger moves magnify rounding.
        {"score_head": (-4, 1.5), r"bbox_head.*layers\.2": (0, 0.03), "sampling_offsets": (0, 0.1)},
    ),
    "ssd_mobilenet_v1": ("ssd/ssd_mobilenet_v1_300_120e_voc", 300, {}),
}
CLASSES = 19
SEGMENTERS = {
    "pp_liteseg": lambda m: m.PPLiteSeg(CLASSES, m.backbones.STDC1()),
    "deeplabv3p": lambda m: m.DeepLabV3P(
        CLASSES, m.backbones.ResNet50_vd(output_stride=8), (0, 3), (1, 12, 24, 36)
    ),
    "segformer_b0": lambda m: m.SegFormer(CLASSES, m.backbones.MixVisionTransformer_B0(), 256),
}


class CRNN(nn.Layer):
    """PaddleOCR's layout: convolutions down to one row, two bidirectional LSTMs and a CTC head."""

    def __init__(self):
        super().__init__()
        layers, widths = [], (3, 32, 64, 128, 256)
        for index, stride in enumerate((2, (2, 1), (2, 1), (2, 1))):
            before, after = widths[index : index + 2]
            convolution = nn.Conv2D(before, after, 3, stride, 1, bias_attr=False)
            layers += [convolution, nn.BatchNorm2D(after), nn.Hardswish()]
        self.backbone = nn.Sequential(*layers, nn.MaxPool2D(2))
        self.encoder = nn.LSTM(widths[-1], 48, num_layers=2, direction="bidirectional")
        self.head = nn.Linear(96, 97)

    def forward(self, x):
        columns = self.backbone(x).squeeze(2).transpose([0, 2, 1])
        return nn.functional.softmax(self.head(self.encoder(columns)[0]), axis=2)


def calibrate(model, example, heads, shift=0.3):
    """Seeds the weights, then scales and shifts each layer to suit what `example` brings it."""
    model.eval()
    for path, parameter in model.named_parameters():
        if "proj_conv" in path:
            continue  # The fixed ramp that turns a distribution into a distance.
        values = seeded(parameter.name, parameter.shape)
        if values.ndim == 1:
            # Gains under 1 and positive shifts keep rounding errors from growing with depth.
            noise = seeded(path, parameter.shape)
            values = 0.6 + 0.4 * noise if path.endswith("weight") else shift + 0.4 * noise
        parameter.set_value(values)
    pending = {}
    for path, layer in model.named_sublayers():
        is_linear = isinstance(layer, nn.Conv2D | nn.Linear) and "proj_conv" not in path
        if is_linear or hasattr(layer, "_variance"):
            targets = [target for pattern, target in heads.items() if re.search(pattern, path)]

            def hook(layer, inputs, target=(*targets, (0, 0.7))[0]):
                pending.pop(layer).remove()  # A shared layer is fitted to its first use.
                _fit(layer, inputs[0], *target)

            pending[layer] = layer.register_forward_pre_hook(hook)
    with paddle.no_grad():
        model(example)
    for unused in pending.values():
        unused.remove()


def _fit(layer, x, mean, deviation):
    is_norm = hasattr(layer, "_variance")
    y = (x if is_norm else layer.forward(x)).numpy()
    rows = np.moveaxis(y, -1 if isinstance(layer, nn.Linear) else 1, 0)
    rows = rows.reshape(len(rows), -1)
    # A pooled feature hardly varies, and dividing by that would amplify rounding errors.
    centre, variance = rows.mean(1), rows.var(1) + 0.05 * np.square(rows).mean()
    if is_norm:
        layer._mean.set_value(centre)
        layer._variance.set_value(variance)
    elif layer.bias is not None:
        factor, bias = np.float32(deviation / np.sqrt(variance.mean())), layer.bias.numpy()
        layer.weight.set_value(layer.weight.numpy() * factor)
        layer.bias.set_value(mean + deviation * bias - factor * (centre - bias))


def _use_current_ops(ops):
    """PaddleDetection's wrappers of these ops predate PIR. Its call sites stay as they are."""

    def multiclass_nms(boxes, scores, *, rois_num=None, background_label=-1, **given):
        names = ("score_threshold", "nms_top_k", "keep_top_k", "nms_threshold", "normalized")
        settings = (*(given[name] for name in names), given["nms_eta"], background_label)
        rows, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores, rois_num, *settings)
        return rows, counts, None

    ops.multiclass_nms = paddle.jit.not_to_static(multiclass_nms)
    for name in ("prior_box", "box_coder", "generate_proposals", "distribute_fpn_proposals"):
        setattr(ops, name, getattr(paddle.vision.ops, name))


def detector(name, configs):
    from ppdet.core.workspace import create, load_config
    from ppdet.modeling import ops

    _use_current_ops(ops)
    config, size, heads = DETECTORS[name]
    model = create(load_config(f"{configs}/{config}.yml").architecture)
    for layer in model.sublayers():
        if hasattr(layer, "convert_to_deploy"):
            layer.convert_to_deploy()
    height, width = (size, size) if size else (160, 192)
    example = {
        "image": paddle.to_tensor(images(3, height, width).numpy()),
        "im_shape": paddle.to_tensor([[height, width]] * 3, "float32"),
        "scale_factor": paddle.ones([3, 2]),
    }
    # Near 0, each of PicoDet's many hardswishes would stretch the outliers further.
    calibrate(model, example, heads, shift=1.5 if name == "picodet_s" else 0.3)
    shapes = {"image": [None, 3, size, size], "im_shape": [None, 2], "scale_factor": [None, 2]}
    if name.startswith(("ppyoloe", "picodet")):
        del shapes["im_shape"]  # Paddle refuses to save an unused input.
    return model, {key: InputSpec(shape, name=key) for key, shape in shapes.items()}


def main(folder, name, configs="configs"):
    if name in DETECTORS:
        model, spec = detector(name, configs)
    else:
        if name == "crnn":
            model, height = CRNN(), 32
        else:
            from paddleseg import models

            model, height = SEGMENTERS[name](models), None
        calibrate(model, paddle.to_tensor(images(3, height or 160, 192).numpy()), {})
        spec = InputSpec([None, 3, height, None], name="x")
    model = paddle.jit.to_static(model, input_spec=[spec], full_graph=True)
    paddle.jit.save(model, str(Path(folder, name, "model")), input_spec=[spec])


if __name__ == "__main__":
    main(*sys.argv[1:])
