"""The pipeline: load, capture, lower and build, verify."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from poros_py.assembly.assembler import Overrides
from poros_py.assembly.recipe import Recipe
from poros_py.building import Build
from poros_py.capture.tracing import Tracer
from poros_py.capture.variants import capture
from poros_py.compiled import CompiledModel
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.inputs import on_host
from poros_py.network.registry import load_entry_points
from poros_py.options import Options, checked_precision, executor_device, op_names
from poros_py.runtime.heap import trim_heap
from poros_py.verification.comparison import Tolerance
from poros_py.verification.verifier import TOLERANCES

log = logging.getLogger("poros_py")


def compile(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str | None = None,
    fallback: bool = True,
    torch_ops: Iterable[Any] = (),
    executor: str = "auto",
    verify: bool = True,
    device: torch.device | str | int | None = None,
    tune: bool = False,
    cuda_graphs: bool = True,
    cache: bool = True,
) -> CompiledModel:
    """Compiles a model to TensorRT. The result is called as the model is, which is left unchanged.

    Args:
        model: An `nn.Module`, a function, an `ExportedProgram`, a scripted or traced module,
            TorchScript IR text, a Paddle layer, or the path of a saved model.
        inputs: A tuple of example arguments, where a `poros.Input` stands for a tensor whose shape
            varies. It may be left out where the model's file holds examples or fixed shapes.
        kwargs: Example keyword arguments.
        precision: None for the model's own dtypes, or "fp32", "tf32", "fp16" or "bf16".
        fallback: Whether PyTorch may run what does not convert; if not, that is an error.
        torch_ops: Ops to keep in PyTorch.
        executor: "gpu", "simulator", or "auto" for the GPU where there is one.
        verify: Whether to compare with the source at the min, opt and max shapes.
        device: The GPU to run on. The default is the model's or its inputs', else the current one.
        tune: Whether to time the model without each rewrite for speed, and keep the fastest.
        cuda_graphs: Whether engines replay CUDA graphs.
        cache: Whether plans and kernels are kept on disk for the next time.
    """
    request = CompileInputs.of(model, inputs, kwargs)
    options = Options(
        checked_precision(precision),
        fallback,
        op_names(torch_ops),
        executor_device(executor, request.nearest_gpu, device),
        cuda_graphs=cuda_graphs,
        cache=cache,
        tune=tune,
    )
    compiled = Compilation(request, options).finish(TOLERANCES if verify else None)
    trim_heap()
    return compiled


class Compilation:
    """The stages' results, for the tools that look inside."""

    def __init__(self, request: CompileInputs, options: Options) -> None:
        if options.tune and options.executor != "gpu":
            raise PorosError("tuning times real engines, so it needs a GPU; leave it out")
        load_entry_points()
        self.request = request
        self.options = options
        log.debug("Capturing %s", request.source.name)
        tracer = Tracer(request.source, request.signature, request.input_devices)
        self.captured = capture(tracer, request.signature.ranges)
        variants = self.captured.variants
        self._build = Build(
            Recipe(
                request.source.name,
                request.signature,
                variants,
                [Overrides() for _ in variants],
                options,
                list(map(str, self.captured.requirements)),
                tracer.unused_weights(variants),
                request.device,
                examples=list(map(on_host, request.given)),
            )
        )
        self.assemblers, self.assemblies = self._build.assemblers, self._build.assemblies

    def finish(self, tolerances: Mapping[str, Tolerance] | None) -> CompiledModel:
        """Tunes if asked, verifies unless there are no tolerances, and hands the model over."""
        if self.options.tune:
            self._build.tune(self.request)
        if tolerances is not None:
            self._build.verify(self.request, tolerances)
        return CompiledModel(self._build)
