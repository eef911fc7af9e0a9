"""`copy_weights`."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from poros_py.capture.tracing import Tracer
from poros_py.compiler import TRACING
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.frontends.load import load_source
from poros_py.frontends.paddle.live import is_layer
from poros_py.frontends.source import Source
from poros_py.graph.inputs import Input
from poros_py.graph.symbols import corner
from poros_py.inspection.describing import printable
from poros_py.inspection.divergence.trace import Trace
from poros_py.inspection.porting.by_name import pair_by_name, read_state_dict, tensors_of
from poros_py.inspection.porting.by_order import Transfer, pair_by_order
from poros_py.inspection.porting.slots import Slot, slots_of
from poros_py.inspection.records import count
from poros_py.progress import say
from poros_py.verification.samples import sample_inputs

_ANY_BATCH, _ANY_SIZE = 2, 64
_MATRICES = ("Linear", "NonDynamicallyQuantizableLinear", "MultiheadAttention")

log = logging.getLogger("poros_py")


@dataclass(frozen=True, repr=False)
class CopiedWeights:
    """What `copy_weights` did. It prints as a summary, with every weight that found no partner."""

    copied: dict[str, list[str]]
    """For each of the port's weights that was set, the source's that it came from."""
    transposed: list[str]
    unset: list[str]
    """The port's weights that found no partner, and are as they were."""
    unused: list[str]
    """The source's weights that found no partner."""

    def __repr__(self) -> str:
        lines = [f"Copied {count(len(self.copied), 'weight')}, {len(self.transposed)} transposed."]
        for names, side in ((self.unset, "port"), (self.unused, "source")):
            lines += [f"No partner for these of the {side}: {', '.join(names)}"] * bool(names)
        return "\n".join(map(printable, lines))


def copy_weights(
    source: Any, port: Any, inputs: Any = None, *, kwargs: Mapping[str, Any] | None = None
) -> CopiedWeights:
    """Copies a Paddle model's weights into its PyTorch port, and lists what found no partner.

    Weights are paired by name if the port has Paddle's names, and otherwise by the order in which
    the two models use them. Linear weights are transposed, and a fused QKV is split or joined.

    Args:
        source: A saved Paddle model, a Paddle layer, a state dict or a `.pdparams` file.
        port: The module, which is changed in place.
        inputs: Example arguments, as for `compile`. The default is what a saved model declares.
        kwargs: Example keyword arguments.
    """
    targets = _weights_of(port)
    state = _state_dict_of(source)
    if state is None:
        source = load_source(source, (inputs, kwargs))
        if inputs is None and not kwargs:
            inputs, kwargs = source.examples or (_any_inputs(source), {})
    has_inputs = inputs is not None or bool(kwargs)
    slots = _slots(port, inputs, kwargs)[0] if has_inputs else []
    by_module = {name: Slot(name, _role_in(port, name), value) for name, value in targets.items()}
    transfers = list(pair_by_name(state or {}, by_module | {each.name: each for each in slots}))
    if state is None or (len(transfers) < len(targets) and has_inputs and is_layer(source)):
        ours, weights = _slots(source, inputs, kwargs)
        transfers = pair_by_order(ours, slots)
        if state is not None:
            known = {value.name: name for name, value in source.state_dict().items()}
            weights = {known.get(name, name): value for name, value in weights.items()}
            transfers = [
                Transfer([x._replace(name=known.get(x.name, x.name)) for x in sources], into)
                for sources, into in transfers
            ]
        return _carry_out(transfers, weights, targets, may_repeat=False)
    return _carry_out(transfers, state, targets, may_repeat=True)


def _weights_of(port: Any) -> dict[str, torch.Tensor]:
    """The port's weights by name. Tied ones appear once."""
    if isinstance(port, str | os.PathLike) or is_layer(port):
        raise PorosError(
            "the port is a path or a Paddle layer; give the Paddle model first, and then the "
            "PyTorch module that is to get its weights"
        )
    weights: dict[Any, tuple[str, torch.Tensor]] = {}
    for name, value in load_source(port).weights.items():
        if isinstance(value, torch.Tensor) and not name.endswith("num_batches_tracked"):
            weights.setdefault((value.data_ptr(), value.shape), (name, value))
    if not weights or any(value.is_meta for _, value in weights.values()):
        raise PorosError("the port has no weights in memory; give an nn.Module that holds them")
    return dict(weights.values())


def _state_dict_of(source: Any) -> dict[str, torch.Tensor] | None:
    """The source's weights, if they have the names of its layers."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".pdparams":
        source = read_state_dict(Path(source).expanduser())
    elif is_layer(source):
        source = source.state_dict()
    return tensors_of(source) if isinstance(source, Mapping) else None


def _any_inputs(source: Source) -> tuple[Input, ...]:
    """Inputs of the declared shapes. Only the order of ops matters, so open sizes are any."""
    if source.inputs is None or any(each.shape is None for each in source.inputs):
        raise PorosError(f"{source.name} does not say what it takes; give example inputs")
    shapes = [
        [size or (_ANY_SIZE if axis else _ANY_BATCH) for axis, size in enumerate(each.shape or ())]
        for each in source.inputs
    ]
    return tuple(
        Input(min=shape, max=shape, dtype=each.dtype)
        for shape, each in zip(shapes, source.inputs, strict=True)
    )


def _slots(model: Any, inputs: Any, kwargs: Any) -> tuple[list[Slot], Mapping[str, Any]]:
    """The weights that the model uses, in order, and all of its weights by name."""
    request = CompileInputs.of(model, inputs, kwargs)
    say(f"Finding the weights of {request.source.name}")
    sizes = corner(request.signature.ranges, "opt")
    with TRACING:
        variant = Tracer(request).trace(sizes)
    samples = sample_inputs(request.signature, request.given, sizes)
    return slots_of(Trace(variant.graph, samples, sizes)), request.source.weights


def _role_in(port: Any, name: str) -> str:
    """The role of a weight that was not seen in use, by the class of its module."""
    module = port
    for part in name.split(".")[:-1]:
        module = getattr(module, part, None)
    kinds = [getattr(module, "original_name", ""), *(x.__name__ for x in type(module).__mro__)]
    if "weight" not in name.rpartition(".")[2]:
        return ""
    return "kernel" if any(each in _MATRICES for each in kinds) else "table"


def _carry_out(
    transfers: Sequence[Transfer],
    weights: Mapping[str, Any],
    targets: Mapping[str, torch.Tensor],
    may_repeat: bool,
) -> CopiedWeights:
    """Copies the weights. A state dict `may_repeat` a recurrent layer's under other names."""
    copied, transposed = {}, []
    for sources, slots in transfers:
        joined = torch.cat([each.upright.flatten() for each in sources])
        for slot, part in zip(slots, joined.split([x.value.numel() for x in slots]), strict=True):
            if slot.name in targets:
                upright = part.reshape(slot.upright.shape)
                targets[slot.name].detach().copy_(upright.T if slot.is_input_first else upright)
                copied[slot.name] = [each.name for each in sources]
                transposed += [slot.name] * (slot.is_input_first != sources[0].is_input_first)
    used = {name for names in copied.values() for name in names}
    unused = [
        name
        for name, value in weights.items()
        if name not in used and not name.endswith("num_batches_tracked")
        if not (may_repeat and ".cell" in f".{name}" and any(value.equal(weights[x]) for x in used))
    ]
    result = CopiedWeights(copied, transposed, [x for x in targets if x not in copied], unused)
    if result.unset or result.unused:
        log.warning("poros_py: %s", result)
    return result
