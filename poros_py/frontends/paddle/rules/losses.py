"""Losses, which a saved model may use as scores."""

import torch
from torch import Tensor
from torch.nn import functional as F

from poros_py.frontends.paddle.registry import paddle_rule


@paddle_rule("bce_loss")
def bce_loss(x: Tensor, label: Tensor) -> Tensor:
    return (label - 1) * (1 - x).log().clamp(min=-100) - label * x.log().clamp(min=-100)


@paddle_rule("log_loss")
def log_loss(x: Tensor, label: Tensor, *, epsilon: float) -> Tensor:
    return (label - 1) * (1 - x + epsilon).log() - label * (x + epsilon).log()


@paddle_rule("sigmoid_cross_entropy_with_logits")
def sigmoid_cross_entropy(
    x: Tensor, label: Tensor, pos_weight: Tensor | None, *, normalize: bool, ignore_index: int
) -> Tensor:
    weight = 1 if pos_weight is None else pos_weight
    is_ignored = label.trunc() == ignore_index
    loss: Tensor = ((1 - label) * x - weight * F.logsigmoid(x)).masked_fill(is_ignored, 0)
    return loss / (~is_ignored).sum().to(x.dtype).clamp(min=1e-5) if normalize else loss


@paddle_rule("cross_entropy_with_softmax")
def cross_entropy_with_softmax(
    x: Tensor, label: Tensor, *, soft_label: bool, use_softmax: bool, ignore_index: int, axis: int
) -> tuple[Tensor, Tensor]:
    """The softmax and its cross-entropy.

    Paddle's softmax takes a logit as at most 64 below the largest.
    """
    if use_softmax:
        x = (x - x.amax(axis, keepdim=True)).clamp(min=-64).softmax(axis)
    logs = x.log().clamp(min=-1e20)
    if soft_label:
        return x, -(label * logs).sum(axis, keepdim=True)
    is_ignored = label == ignore_index
    picked = logs.gather(axis, label.long().masked_fill(is_ignored, 0))
    return x, -picked.masked_fill(is_ignored, 0)


@paddle_rule("nll_loss")
def nll_loss(
    x: Tensor, label: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> Tensor:
    """The negative log-likelihood.

    Where every label is ignored the mean is 0, and in PyTorch NaN.
    """
    is_ignored = label == ignore_index
    label = label.masked_fill(is_ignored, 0)
    weights = (x.new_ones(label.shape) if weight is None else weight[label]) * ~is_ignored
    losses = -x.gather(1, label[:, None])[:, 0].masked_fill(is_ignored, 0) * weights
    if reduction == "none":
        return losses
    total = weights.sum()
    return losses.sum() / total.masked_fill(total == 0, 1) if reduction == "mean" else losses.sum()


@paddle_rule("huber_loss")
def huber_loss(x: Tensor, label: Tensor, *, delta: float) -> Tensor:
    gap = (label - x).abs()
    return torch.where(gap <= delta, gap * gap / 2, delta * (gap - delta / 2))


@paddle_rule("kldiv_loss")
def kldiv_loss(x: Tensor, label: Tensor, *, reduction: str, log_target: bool = False) -> Tensor:
    if log_target:
        loss = label.exp() * (label - x)
    else:
        loss = torch.where(label <= 0, 0, label * (label.log() - x))
    if reduction == "none":
        return loss
    return loss.sum() / {"sum": 1, "mean": loss.numel(), "batchmean": x.shape[0]}[reduction]


@paddle_rule("label_smooth")
def label_smooth(label: Tensor, prior: Tensor | None, *, epsilon: float) -> Tensor:
    return label * (1 - epsilon) + epsilon * (1 / label.shape[-1] if prior is None else prior)
