"""What kind of op a step is, and the part that each of its weights and numbers plays."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from poros_py.inspection.divergence.steps import Step

_FAMILIES = {
    "conv_transpose": r"conv_transpose\dd",
    "conv": r"conv\dd|_?convolution",
    "matmul": r"linear|matmul|b?mm|addmm|baddbmm|einsum",
    "batch_norm": r".*batch_norm.*",
    "layer_norm": r"(native_)?layer_norm",
    "group_norm": r"(native_)?group_norm|instance_norm",
    "softmax": r"_?softmax",
    "clamp": r"clamp|clip|hardtanh|relu6",
    "mul": r"mul|div|multiply|true_divide",
}
SELECTING = frozenset({"chunk", "narrow", "select", "slice", "split", "split_with_sizes", "unbind"})
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ROLES_BY_OP = {"add": "bias", "sub": "mean", "mul": "scale", "div": "scale", "embedding": "table"}
_NORM_ROLES = {
    "weight": "norm scale",
    "bias": "norm shift",
    "running_mean": "mean",
    "running_var": "variance",
}


class Use(NamedTuple):
    """A constant operand of an op."""

    user: Step
    operand: Step
    role: str
    """"kernel", "table", "bias", "scale", "norm scale", "norm shift", "mean", "variance" or ""."""
    is_input_first: bool = False
    """Whether it is a matrix of shape [in, out], as in Paddle's `Linear`, and not [out, in]."""


def family(step: Step) -> str:
    """One name for the ops that frameworks use interchangeably."""
    if step.arguments.get("transposed") is True:
        return "conv_transpose"
    return next((k for k, ops in _FAMILIES.items() if re.fullmatch(ops, step.name)), step.name)


def adds_a_bias(step: Step) -> bool:
    """Whether it adds the bias of the op before, which in PyTorch is that op's argument."""
    live = step.live_operands
    is_sum = step.name == "add" and len(live) == 1 and bool(step.weight_names)
    return is_sum and family(live[0].base) in ("conv", "conv_transpose", "matmul")


def uses(step: Step) -> Iterator[Use]:
    """The constant operands in the order in which they take effect."""
    for name, argument in step.arguments.items():
        operands = list(argument) if isinstance(argument, list | tuple) else [argument]
        if step.name in _RECURRENT and name == "params":
            yield from _recurrent_uses(step, operands)
            continue
        for position, operand in enumerate(operands):
            if type(operand) is Step and not operand.is_live:
                yield Use(step, operand, *_role(step, name, position))


def _recurrent_uses(step: Step, weights: list[Any]) -> Iterator[Use]:
    if not step.arguments["has_biases"]:
        yield from (Use(step, each, "kernel") for each in weights)
        return
    layers = step.arguments["num_layers"] * (2 if step.arguments["bidirectional"] else 1)
    count = len(weights) // layers
    for start in range(0, len(weights), count):
        for offset in (0, 2, 1, 3, 4)[:count]:
            yield Use(step, weights[start + offset], "bias" if offset in (2, 3) else "kernel")


def _role(step: Step, name: str, position: int) -> tuple[str, bool]:
    kind = family(step)
    if "norm" in kind or name.startswith("norm_"):
        return _NORM_ROLES.get(re.sub(r"^norm_|_\d$", "", name), ""), False
    if step.name == "einsum":
        terms, _, result = step.arguments["equation"].replace(" ", "").partition("->")
        return "kernel", terms.split(",")[position][:1] not in result
    if "bias" in name or name in ("b_ih", "b_hh") or (step.name == "addmm" and name == "self"):
        return "bias", False
    if kind == "matmul":
        return "kernel", name in ("other", "mat2")
    if step.name in _ROLES_BY_OP or step.name == "prelu":
        return _ROLES_BY_OP.get(step.name, "scale"), False
    if step.name in ("index", "index_select") and name == "self":
        return "table", False
    return "kernel" if "weight" in name or name in ("w_ih", "w_hh") else "", False
