"""Builds a network into a plan: TensorRT's serialised engine."""

import threading
from dataclasses import dataclass

from poros_py.errors import BuildError
from poros_py.graph.symbols import corner, evaluate
from poros_py.network.binding import LOGGER, trt
from poros_py.network.definition import builder
from poros_py.network.network import Network

_BUILDING = threading.Lock()


@dataclass(frozen=True)
class Plan:
    data: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def build_plan(net: Network) -> Plan:
    with _BUILDING:
        LOGGER.take_errors()
        config = builder().create_builder_config()
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
        if net.exact_float32:
            config.clear_flag(trt.BuilderFlag.TF32)
        varying = [x for x in net.inputs if not all(size.is_static for size in x.shape)]
        if varying:
            profile = builder().create_optimization_profile()
            usual = corner(net.ranges, "opt")
            for x in varying:
                low, high = [size.min for size in x.shape], [size.max for size in x.shape]
                profile.set_shape(x.raw.name, low, [evaluate(n.expr, usual) for n in x.shape], high)
            config.add_optimization_profile(profile)
        serialised = builder().build_serialized_network(net.raw, config)
        if serialised is None:
            raise BuildError(f"TensorRT fails to build it: {LOGGER.take_errors()}")
    return Plan(
        bytes(serialised),
        tuple(x.raw.name for x in net.inputs),
        tuple(net.raw.get_output(index).name for index in range(net.raw.num_outputs)),
    )
