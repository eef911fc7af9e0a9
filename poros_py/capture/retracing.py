"""Takes the in-place ops out of a program whose control flow PyTorch's own ops would reject."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from poros_py.capture.torch_private import BOOL_AS_INT, higher_order_op
from poros_py.frontends import control_flow


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program, traced again without its writes. This consumes `program`."""
    # `item` fails there on a tensor whose size or place in its storage is symbolic.
    ours = {
        **_stand_in_ops(),
        torch.ops.aten.item.default: torch.ops.aten._local_scalar_dense.default,
    }
    for module in program.graph_module.modules():
        if isinstance(module, GraphModule):
            _read_bools_as_ints(module.graph)
            for node in module.graph.nodes:
                node.target = ours.get(node.target, node.target)
            _separate_copies(module.graph)
            module.recompile()
    # Outside inference mode, this would also expand every upsample into dozens of nodes.
    with torch.inference_mode():
        retraced: ExportedProgram = program.run_decompositions({})
    return retraced


def _read_bools_as_ints(graph: Graph) -> None:
    """Casts in the tensor each bool that an assertion takes as an int.

    PyTorch 2.11 cannot trace the cast of a symbolic bool.
    """
    for cast in graph.find_nodes(op="call_function", target=BOOL_AS_INT):
        (read,) = cast.all_input_nodes
        if read.target is torch.ops.aten.item.default and len(read.users) == 1:
            with graph.inserting_before(read):
                wide = graph.call_function(torch.ops.aten.to.dtype, (read.args[0], torch.int64))
            wide.meta.update(read.all_input_nodes[0].meta)
            read.update_arg(0, wide)
            read.meta.update(val=cast.meta["val"])
            bound = read.meta.get("unbacked_bindings", ())
            read.meta.update(unbacked_bindings=dict.fromkeys(bound, ()))
            cast.replace_all_uses_with(read)
            graph.erase_node(cast)


def _separate_copies(graph: Graph) -> None:
    """Gives each copy into an input or a buffer a clone of its value.

    Export gets its outputs mixed up if one tensor is the new value of two.
    """
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        target, value = write.args[:2]
        if isinstance(value, Node) and target.op == "placeholder":
            with graph.inserting_before(write):
                clone = graph.call_function(torch.ops.aten.clone.default, (value,))
            clone.meta.update(write.meta, val=value.meta.get("val"))
            write.update_arg(1, clone)


def _loop(test: Any, body: Any, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    return control_flow.loop(test, body, carried, operands, **body.meta.get("count", {}))


@functools.cache
def _stand_in_ops() -> dict[Any, Any]:
    """Our ops for control flow. Each records, when traced, the one that it stands in for."""
    return {
        torch.ops.higher_order.cond: higher_order_op("poros_cond", control_flow.branch),
        torch.ops.higher_order.while_loop: higher_order_op("poros_loop", _loop),
    }
