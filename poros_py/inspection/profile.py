"""A model's latency against eager, and its time by layer traced back to source ops."""

import contextlib
import dataclasses
import json
import logging
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from poros_py.compiled import CompiledModel
from poros_py.compiler import Compilation
from poros_py.graph.origin import Origin, origin_of
from poros_py.graph.symbols import corner
from poros_py.graph.types import all_nodes
from poros_py.inspection.describing import printable
from poros_py.network.binding import trt
from poros_py.report import Report
from poros_py.runtime.gpu import GpuEngine
from poros_py.tuning import seconds_per_call
from poros_py.verification.samples import describe, sample_inputs
from poros_py.verification.verifier import TOLERANCES

SHOWN_LAYERS = 25
_PROFILED_CALLS = 20

log = logging.getLogger("poros_py")


@dataclass(frozen=True)
class LayerTime:
    layer: str
    milliseconds: float
    ops: list[str]
    sources: list[str]


@dataclass(frozen=True)
class Profile:
    gpu: str
    inputs: str
    milliseconds: float
    eager_milliseconds: float
    layers: list[LayerTime]
    """The slowest first."""
    report: Report

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        yield from self.report.__rich_console__()
        total = sum(each.milliseconds for each in self.layers)
        table = Table("ms", "Share", *(Column(name, overflow="fold") for name in ("Ops", "Source")))
        for each in self.layers[:SHOWN_LAYERS]:
            ops = ", ".join(each.ops) or each.layer
            cells = f"{each.milliseconds:.4f}", f"{each.milliseconds / (total or 1):.1%}", ops
            table.add_row(*map(Text, (*cells, "\n".join(each.sources[:3]))))
        if self.layers:
            yield table
            yield Text(f"Timed one by one, all {len(self.layers)} layers take {total:.3f} ms.")
        yield Text(
            f"{self.inputs} on {self.gpu}: {self.milliseconds:.3f} ms a call, against eager "
            f"PyTorch's {self.eager_milliseconds:.3f} "
            f"({self.eager_milliseconds / self.milliseconds:.1f}x)",
            "bold",
        )


def profile(compilation: Compilation) -> Profile:
    """Times a model and its layers.

    At the opt shapes. The compilation must be for a GPU, with `describes_layers`.
    """
    model = CompiledModel(compilation.finish(TOLERANCES))
    request, device = compilation.given, compilation.options.device
    assert request is not None
    samples = sample_inputs(
        request.signature, request.given, corner(request.signature.ranges, "opt")
    )
    args, kwargs = request.signature.arguments([sample.to(device) for sample in samples])
    log.debug("Timing")
    eager = request.source.reference
    eager = eager.to(device) if isinstance(eager, torch.nn.Module) else eager
    half = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(model.report.precision or "")
    with torch.no_grad():
        ours = seconds_per_call(lambda: model(*args, **kwargs), device)
        with torch.autocast("cuda", half, enabled=half is not None):
            theirs = seconds_per_call(lambda: eager(*args, **kwargs), device)
    with contextlib.ExitStack() as stack:
        recorders = [
            (stack.enter_context(_Recorder(engine.gpu).recording()), origins)
            for executable in compilation.executables
            for origins in [
                {node.name: origin_of(node) for node in all_nodes(executable.program.graph)}
            ]
            for engine in executable.engines
            if engine.gpu is not None
        ]
        for _ in range(_PROFILED_CALLS):
            model(*args, **kwargs)
    layers = [
        x for each, origins in recorders for x in traced_back(each.times, each.layers, origins)
    ]
    layers.sort(key=lambda each: -each.milliseconds)
    gpu = torch.cuda.get_device_name(device)
    return Profile(gpu, describe(samples), ours * 1e3, theirs * 1e3, layers, model.report)


def traced_back(
    times: Mapping[str, Sequence[float]], layers: Sequence[Any], origins: Mapping[str, Origin]
) -> Iterator[LayerTime]:
    """Each layer's time, with the source ops that it computes.

    `layers` are as TensorRT describes them. A fused one's metadata lists our nodes' names.
    """
    nodes = {
        each["Name"]: each.get("Metadata", "").replace("\x1e", "\x1f").split("\x1f")
        for each in layers
    }
    for layer, taken in times.items():
        found = [origins[name] for name in nodes.get(layer, ()) if name in origins]
        yield LayerTime(
            layer,
            statistics.median(taken) * len(taken) / _PROFILED_CALLS,
            list(dict.fromkeys(printable(origin.op) for origin in found)),
            list(dict.fromkeys(printable(origin.location) for origin in found)),
        )


class _Recorder(trt.IProfiler):  # type: ignore[misc]
    def __init__(self, engine: GpuEngine) -> None:
        trt.IProfiler.__init__(self)
        self._engine = engine
        self.times: dict[str, list[float]] = defaultdict(list)
        self.layers: list[Any] = []

    def report_layer_time(self, layer: str, milliseconds: float) -> None:
        self.times[layer].append(milliseconds)

    @contextlib.contextmanager
    def recording(self) -> Iterator["_Recorder"]:
        with self._engine.profiled(self) as raw:
            text = raw.create_engine_inspector().get_engine_information(
                trt.LayerInformationFormat.JSON
            )
            self.layers = json.loads(text, strict=False)["Layers"]
            yield self
