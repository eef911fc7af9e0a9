"""Random weights under which a wrong op shows in the output, and fewer of them."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import is_parametrized

_STACKS = ("blocks", "layers", "blocks_token_only", "parallel_blocks")
_STACKS += tuple(f"serial_blocks{stage}" for stage in ("", 1, 2, 3, 4))
_CODEBOOKS = ("embed", "embed_sum")
_WIDE, _NARROW = 2000, 128


@torch.no_grad()
def randomize(model: nn.Module) -> None:
    """Gives every layer an effect of ordinary size.

    Fresh models have zeroed biases and last layers, layer scales near 0, and weights so small that
    attention is an even average. Parameters with a design of their own, such as decay rates, stay.
    """
    for module in model.modules():
        for name, table in module.named_buffers(recurse=False):
            if name in _CODEBOOKS:
                table.normal_()
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel() or is_parametrized(module):
                continue
            is_small = not weight.isfinite().all() or weight.abs().max() < 0.25
            if isinstance(module, _BatchNorm) and name == "bias":
                weight.uniform_(0.5, 1.5)  # At a ReLU's kink, each layer amplifies rounding errors.
            elif isinstance(module, nn.Embedding):
                weight.normal_(0, 0.5)
            elif weight.ndim > 1 and (is_small or isinstance(module, nn.Linear | _ConvNd)):
                weight.normal_(
                    0, 1 / math.sqrt(max(weight[0].numel(), 4)) if len(weight) > 1 else 0.2
                )
            elif is_small:
                weight.normal_(0, 0.1) if "bias" in name else weight.uniform_(0.2, 0.6)
            elif weight.min() == weight.max():
                weight.mul_(torch.empty_like(weight).uniform_(0.8, 1.2))


def calibrate(model: nn.Module, run: Callable[[], object]) -> None:
    """Sets each batch norm's statistics from one run, in which the model stays in eval mode."""

    def observe(norm: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        variance = values.var(1, correction=0)
        norm.running_mean.copy_(values.mean(1))
        # A channel that hardly varies in so few samples would be blown up on others.
        norm.running_var.copy_(variance + 0.1 * values.square().mean() + 1e-6)

    norms = [x for x in model.modules() if getattr(x, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(observe) for norm in norms]
    if hooks:
        run()
    for hook in hooks:
        hook.remove()


@torch.no_grad()
def equalize(model: nn.Module, run: Callable[[], object]) -> None:
    """Scales each layer so that, in one run, its results vary by 1 from row to row.

    In a deep stack with no norms, the input otherwise fades until the biases drown it.
    """

    def scale(layer: nn.Module, inputs: tuple[torch.Tensor, ...], result: torch.Tensor):
        if layer in done or len(result) < 2 or not (spread := result.std(0).mean()) > 0:
            return None
        done.add(layer)
        layer.weight = layer.weight.div_(spread)
        return layer.forward(*inputs)

    done: set[nn.Module] = set()
    layers = [x for x in model.modules() if isinstance(x, nn.Linear | _ConvNd)]
    hooks = [layer.register_forward_hook(scale) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()


def cut(model: nn.Module) -> nn.Module:
    return narrow_wide_layers(drop_repeated_blocks(model))


def narrow_wide_layers(model: nn.Module) -> nn.Module:
    """Narrows the thousands of features that lie between two layers, as in VGG's classifier."""
    layers = [x for x in model.modules() if next(x.parameters(recurse=False), None) is not None]
    for first, second in itertools.pairwise(layers):
        is_dense = _is_dense(first) and _is_dense(second)
        if is_dense and len(first.weight) == second.weight.shape[1] >= _WIDE:
            second.weight = nn.Parameter(second.weight[:, :_NARROW].clone())
            for name, weight in list(first.named_parameters()):
                setattr(first, name, nn.Parameter(weight[:_NARROW].clone()))
    return model


def _is_dense(layer: nn.Module) -> bool:
    return type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d) and getattr(layer, "groups", 1) == 1


def drop_repeated_blocks(model: nn.Module) -> nn.Module:
    """Removes each block of a stack that is built just like an earlier one."""
    for name, stack in list(model.named_modules()):
        is_listed = isinstance(stack, nn.ModuleList) and name.rpartition(".")[2] in _STACKS
        if isinstance(stack, nn.Sequential) or is_listed:
            seen = set()
            for index, block in reversed(list(enumerate(stack))):
                if sum(1 for _ in block.parameters()) > 2 and (design := _design(block)):
                    if design in seen:
                        del stack._modules[list(stack._modules)[index]]
                    seen.add(design)
            if is_listed:
                stack._modules = {str(n): block for n, block in enumerate(stack._modules.values())}
    return model


def _design(block: nn.Module) -> str:
    """The block's layers, shapes and settings, less the floats, such as rates of dropout."""
    return repr(
        [
            (type(module), [x.shape for x in module.parameters(recurse=False)], settings)
            for module in block.modules()
            for settings in [[x for x in vars(module).values() if isinstance(x, int | str | tuple)]]
        ]
    )
