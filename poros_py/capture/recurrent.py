"""Keeps the length of a recurrent layer symbolic.

PyTorch learns the shapes of an LSTM's results by unrolling it, which fixes the length. Here a
formula gives them, and the graph gets the same ATen op.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from poros_py.graph.torch_private import is_recording, off_the_record, record_call, schema_of

_OPS = {
    name: getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
_SPELLINGS = {
    spelling: op
    for name, op in _OPS.items()
    for spelling in (getattr(torch, name), op.overloadpacket, op)
}


class SymbolicLengths(TorchFunctionMode):
    """Records recurrent layers without unrolling them. Enter it inside a trace."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SPELLINGS and is_recording():
            op = _SPELLINGS[func]
            names = [argument.name for argument in schema_of(op).arguments]
            given = {**dict(zip(names, args, strict=False)), **kwargs}
            if isinstance(given.get("has_biases"), int) and "batch_first" in given:  # Not packed.
                arguments = tuple(given[name] for name in names)
                with off_the_record():
                    results = _results(*arguments)
                record_call(op, arguments, results)
                return results
        return func(*args, **kwargs)


def retraced(
    program: ExportedProgram, retrace: Callable[[ExportedProgram], ExportedProgram]
) -> ExportedProgram:
    """`retrace(program)`, during which ops that are never unrolled stand in for the layers."""
    stand_ins = _stand_ins()
    originals = {ours: op for op, ours in stand_ins.items()}
    return _retargeted(retrace(_retargeted(program, stand_ins)), originals)


def _results(x: torch.Tensor, hx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
    *_, bidirectional, batch_first = arguments
    states = [hx] if isinstance(hx, torch.Tensor) else hx
    # Time is the outer axis in memory too, which decides whether a later reshape is a view.
    sizes = (x.transpose(0, 1) if batch_first else x).shape[:2]
    outputs = x.new_empty(*sizes, (1 + bidirectional) * states[0].shape[2])
    finals = (x.new_empty(state.shape) for state in states)
    return outputs.transpose(0, 1) if batch_first else outputs, *finals


@functools.cache
def _stand_ins() -> dict[Any, Any]:
    for name, op in _OPS.items():
        torch.library.define(f"poros::{name}", str(schema_of(op)).partition(".input")[2])
        torch.library.register_fake(f"poros::{name}", _results)
    return {op: getattr(torch.ops.poros, name).default for name, op in _OPS.items()}


def _retargeted(program: ExportedProgram, targets: Mapping[Any, Any]) -> ExportedProgram:
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            nodes = [node for node in module.graph.nodes if node.target in targets]
            for node in nodes:
                node.target = targets[node.target]
            if nodes:
                module.recompile()
    return program
