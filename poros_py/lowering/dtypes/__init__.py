"""The dtypes that TensorRT does not compute in, as dtypes that it does.

A complex number is a pair of float32, and an integer of 8 or 16 bits is an int32. Each op on one
is decomposed into ops on those, between two changes of representation. The changes cancel from one
op to the next, and those that are left at an engine's edges run on the host.
"""

from torch.fx import Node

from poros_py.graph.torch_private import OpOverload
from poros_py.lowering.decomposing import Definition
from poros_py.lowering.dtypes import complex_numbers, float64, small_integers
from poros_py.lowering.dtypes.ops import dtypes_of

_EMULATED = {*complex_numbers.DTYPES, *small_integers.DTYPES}


def is_emulated(node: Node) -> bool:
    """Whether the op reads or makes a dtype that other ops can stand in for."""
    return isinstance(node.target, OpOverload) and not _EMULATED.isdisjoint(dtypes_of(node))


def emulation_of(node: Node) -> Definition | None:
    """The op in terms of the dtypes that TensorRT has, if it needs that and there is a way."""
    if not isinstance(node.target, OpOverload):
        return None
    families = (float64, complex_numbers, small_integers)
    family = next((each for each in families if dtypes_of(node) & set(each.DTYPES)), None)
    return None if family is None else family.emulation_of(node)
