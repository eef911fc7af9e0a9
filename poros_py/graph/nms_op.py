"""`poros::batched_nms`: torchvision's function as one op. Saved files rely on its schema.

The function chooses its method by the number of boxes, which a trace does not know.
"""

import importlib

import torch
from torch import Tensor


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    kept: Tensor = importlib.import_module("torchvision.ops").batched_nms(
        boxes, scores, idxs, iou_threshold
    )
    return kept


def _fake(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


_LIBRARY = torch.library.Library("poros", "FRAGMENT")
_LIBRARY.define(
    "batched_nms(Tensor boxes, Tensor scores, Tensor idxs, float iou_threshold) -> Tensor"
)
_LIBRARY.impl("batched_nms", _batched_nms, "CompositeExplicitAutograd")
torch.library.register_fake("poros::batched_nms", _fake, lib=_LIBRARY)

BATCHED_NMS = torch.ops.poros.batched_nms.default
