"""A typed layer over TensorRT, and the registry: all that a converter needs."""

from poros_py.errors import Unsupported
from poros_py.network.binding import Activation, Elementwise, Reduction, Unary, trt
from poros_py.network.network import Network
from poros_py.network.registry import converter
from poros_py.network.size import Size
from poros_py.network.tensor import Tensor

__all__ = [
    "Activation",
    "Elementwise",
    "Network",
    "Reduction",
    "Size",
    "Tensor",
    "Unary",
    "Unsupported",
    "converter",
    "trt",
]
