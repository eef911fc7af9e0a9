"""Measures each float32 tensor of a graph: how large it gets, and how much rounding it matters."""

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from poros_py.graph.types import constant_of, tensor_types
from poros_py.lowering.precision import op_name
from poros_py.simulator.layers.common import tf32
from poros_py.verification.emulation import Emulator, Op
from poros_py.verification.samples import SEED
from poros_py.verification.trial import Trial

_LEAST_GAIN = 1e-6
"""What a tensor's own squared error counts for, where no gradient reaches it."""


class Variance(NamedTuple):
    """What rounding one tensor adds to the squared relative error of the results."""

    in_tf32: float = 0.0
    beyond_tf32: float = 0.0
    """What more it adds in the narrow dtype: fp16 underflows, and bf16 has fewer bits."""


def chooses(node: Node) -> bool:
    """Whether it makes integers or bools of floats, so that a near tie may go either way."""
    if op_name(node).startswith(("is", "max_pool", "adaptive_max_pool")):
        return False
    takes = (x for operand in node.all_input_nodes for x in tensor_types(operand))
    return (
        node.target is not operator.getitem
        and any(x.dtype.is_floating_point for x in takes)
        and any(
            not x.dtype.is_floating_point and not x.dtype.is_complex for x in tensor_types(node)
        )
    )


def peaks(emulator: Emulator, trial: Trial) -> tuple[Any, dict[Node, float]]:
    """The result with no casts, and the largest finite magnitude of each tensor on the way."""
    found: dict[Node, float] = defaultdict(float)

    def note(node: Any, x: Any) -> None:
        if isinstance(node, Node) and _is_float32(x) and constant_of(node) is None:
            found[node] = max(found[node], float(x.nan_to_num(0, 0, 0).abs().max()))

    def run(node: Node, /, *args: Any, **kwargs: Any) -> Any:
        operands = _leaves((node.args, node.kwargs))
        for operand, x in zip(operands, _leaves((args, kwargs)), strict=False):
            if operand not in ops:
                note(operand, x)
        note(node, result := _op_of(node)(*args, **kwargs))
        return result

    ops = set(emulator.ops)
    return emulator.unrounded(trial, lambda node: functools.partial(run, node)), found


def variances(emulator: Emulator, trial: Trial, half: torch.dtype) -> dict[Node, Variance]:
    """Each tensor's, to first order, from one forward and one backward pass.

    The gradient of a random sum of the results says how much each element's error shows in them.
    """
    tape = _Tape(set(emulator.ops), half)
    emulator.unrounded(trial, lambda node: functools.partial(tape.run, node))
    # Where an op has no derivative, those before it keep the least gain.
    with contextlib.suppress(RuntimeError), torch.inference_mode(False):
        tape.backward()
    return tape.found


class _Tape:
    """Runs ops under autograd, with a tap on each float32 tensor."""

    def __init__(self, ops: Container[Node], half: torch.dtype) -> None:
        self.found: dict[Node, Variance] = defaultdict(Variance)
        self._ops, self._half = ops, half
        self._ends: list[Tensor] = []
        with torch.inference_mode(False):
            self._anchor = torch.zeros((), requires_grad=True)
            """Makes gradients flow to weights, without storing them there."""

    def run(self, node: Node, /, *args: Any, **kwargs: Any) -> Any:
        with torch.inference_mode(False), torch.enable_grad():
            try:
                result = self._call(node, (args, kwargs), taps_constants=True)
            except RuntimeError:  # A batch norm's statistics may have no gradient.
                result = self._call(node, (args, kwargs), taps_constants=False)
            if _is_float32(result):
                result = self._tapped(node, result)
                if self._is_end(node):
                    self._ends.append(result)
        return result

    def backward(self) -> None:
        generator, gradients = torch.Generator().manual_seed(SEED), []
        for end in self._ends:
            size = float(end.detach().nan_to_num(0, 0, 0).norm()) or 1.0
            signs = torch.randn(end.shape, generator=generator, device="cpu").sign()
            gradients.append(signs.to(end) / size)
        ends, self._ends = self._ends, []
        if ends:
            torch.autograd.backward(ends, gradients)

    def _call(self, node: Node, arguments: Any, taps_constants: bool) -> Any:
        operands = iter(_leaves((node.args, node.kwargs)))

        def prepared(x: Any) -> Any:
            operand = next(operands, None)
            if not isinstance(x, Tensor) or not isinstance(operand, Node) or operand in self._ops:
                return x
            is_constant = constant_of(operand) is not None
            # State is overwritten before the backward pass.
            x = x.detach() if is_constant and not x.is_inference() else x.detach().clone()
            is_tapped = _is_float32(x) and (taps_constants or not is_constant)
            return self._tapped(operand, x) if is_tapped else x

        args, kwargs = map_aggregate(arguments, prepared)
        return _op_of(node)(*args, **kwargs)

    def _is_end(self, node: Node) -> bool:
        """Whether gradients start here: it leaves the engines, or a choice is made by it."""
        return any(user not in self._ops or chooses(user) for user in node.users)

    def _tapped(self, node: Node, x: Tensor) -> Tensor:
        size = float(x.detach().nan_to_num(0, 0, 0).norm()) or 1.0
        self._note(node, x.detach(), math.sqrt(_LEAST_GAIN) / size)
        tap: Any = _Tap.apply
        tapped: Tensor = tap(x, self._anchor, functools.partial(self._note, node))
        return tapped

    def _note(self, node: Node, x: Tensor, gradient: Tensor | float) -> None:
        fine, coarse = (
            float(((rounded - x) * gradient).nan_to_num_(0, 0, 0).norm()) ** 2
            for rounded in (tf32(x), x.to(self._half).float())
        )
        before = self.found[node]
        self.found[node] = Variance(before[0] + fine, before[1] + max(coarse - fine, 0.0))


class _Tap(torch.autograd.Function):
    """Passes a tensor on, and shows it to a function beside its gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, _: Tensor, show: Any) -> Tensor:
        context.show = show
        context.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        context.show(context.saved_tensors[0].detach(), gradients[0])
        return gradients[0] if context.needs_input_grad[0] else None, None, None


def _op_of(node: Node) -> Op:
    assert callable(node.target)
    return node.target


def _is_float32(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == torch.float32 and x.numel() > 0


def _leaves(arguments: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(arguments, leaves.append)
    return leaves
