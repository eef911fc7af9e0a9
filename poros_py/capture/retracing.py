"""Takes the in-place ops out of a program whose control flow PyTorch's own ops would reject."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from poros_py.frontends import control_flow
from poros_py.graph.torch_private import higher_order_op


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """Consumes `program`."""
    ours = _stand_in_ops()
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            for node in module.graph.nodes:
                node.target = ours.get(node.target, node.target)
            module.recompile()
    # Outside inference mode, this would also expand every upsample into dozens of nodes.
    with torch.inference_mode():
        retraced: ExportedProgram = program.run_decompositions({})
    return retraced


def _loop(test: Any, body: Any, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    return control_flow.loop(test, body, carried, operands, **body.meta.get("count", {}))


@functools.cache
def _stand_in_ops() -> dict[Any, Any]:
    """Each records, when traced, the PyTorch op that it stands in for."""
    return {
        torch.ops.higher_order.cond: higher_order_op("poros_cond", control_flow.branch),
        torch.ops.higher_order.while_loop: higher_order_op("poros_loop", _loop),
    }
