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
class Settings:
    """Of the builder. They are part of each plan's key."""

    workspace_bytes: int | None = None
    describes_layers: bool = False
    version: int = 1
    """Raise it whenever `build_plan` sets anything else."""


@dataclass(frozen=True)
class Plan:
    data: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    opt: tuple[tuple[int, ...], ...]
    """The shape of each input that the plan is tuned for."""
    is_dynamic: bool
    layers: int

    @staticmethod
    def of(net: Network, data: bytes) -> "Plan":
        profile = profile_of(net)
        return Plan(
            data,
            tuple(profile),
            tuple(net.raw.get_output(index).name for index in range(net.raw.num_outputs)),
            tuple(tuple(opt) for _, opt, _ in profile.values()),
            any(low != high for low, _, high in profile.values()),
            net.raw.num_layers,
        )


def profile_of(net: Network) -> dict[str, tuple[list[int], list[int], list[int]]]:
    """The min, opt and max shape of each input."""
    opt = corner(net.ranges, "opt")
    return {
        x.raw.name: (
            [size.min for size in x.shape],
            [evaluate(size.expr, opt) for size in x.shape],
            [size.max for size in x.shape],
        )
        for x in net.inputs
    }


def build_plan(net: Network, settings: Settings) -> Plan:
    with _BUILDING:
        LOGGER.take_errors()
        config = builder().create_builder_config()
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
        if net.exact_float32:
            config.clear_flag(trt.BuilderFlag.TF32)
        if settings.workspace_bytes is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_bytes)
        if settings.describes_layers:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        varying = [x.raw.name for x in net.inputs if not all(size.is_static for size in x.shape)]
        if varying:
            profile, shapes = builder().create_optimization_profile(), profile_of(net)
            for name in varying:
                profile.set_shape(name, *shapes[name])
            config.add_optimization_profile(profile)
        serialised = builder().build_serialized_network(net.raw, config)
        if serialised is None:
            raise BuildError(f"TensorRT fails to build it: {LOGGER.take_errors()}")
    return Plan.of(net, bytes(serialised))
