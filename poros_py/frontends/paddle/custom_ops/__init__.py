"""PyTorch custom ops, `torch.ops.poros.*`, for detection work whose sizes depend on data.

They run between engines, on the model's device, and need neither Paddle nor torchvision. Saved
models hold their names and arguments, so those must not change.
"""

from poros_py.frontends.paddle.custom_ops import nms, proposals, roi_align  # noqa: F401
