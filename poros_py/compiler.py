"""The pipeline: load, capture, lower and build, verify."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import poros_py.converters  # noqa: F401
from poros_py.assembly.assembler import Assembler, Assembly, Overrides, explained
from poros_py.errors import PorosError
from poros_py.frontends.capture import capture
from poros_py.frontends.request import Request
from poros_py.frontends.tracing import Tracer
from poros_py.lowering.selection import ASKED_FOR
from poros_py.network.registry import load_entry_points
from poros_py.options import Options, checked_precision, executor_device, op_names
from poros_py.report import Report
from poros_py.runtime.model import CompiledModel
from poros_py.verification.comparison import Tolerance
from poros_py.verification.trial import trials_for
from poros_py.verification.verifier import TOLERANCES, Verifier, coarsest_precision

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
        verify: Whether to compare with the source at the smallest, usual and largest shapes.
    """
    request = Request.of(model, inputs, kwargs)
    device = executor_device(executor, request.device)
    options = Options(
        checked_precision(precision),
        fallback,
        op_names(torch_ops),
        device,
        cuda_graphs=cuda_graphs,
        cache=cache,
    )
    return Compilation(request, options).finish(TOLERANCES if verify else None)


class Compilation:
    """The stages' results, for the tools that look inside."""

    def __init__(self, request: Request, options: Options) -> None:
        load_entry_points()
        self.request = request
        self.options = options
        log.debug("Capturing %s", request.source.name)
        tracer = Tracer(request.source, request.signature, request.input_devices)
        self.captured = capture(tracer, request.signature.ranges)
        states: dict[int, torch.Tensor] = {}
        site = options.site()
        self.assemblers = [
            Assembler(each, options, states, site) for each in self.captured.variants
        ]
        self.assemblies = [assembler.assemble(Overrides()) for assembler in self.assemblers]
        if not options.fallback:
            _refuse_fallbacks(self.assemblies)

    def finish(self, tolerances: Mapping[str, Tolerance] | None) -> CompiledModel:
        """Verifies, unless there are no tolerances, and hands the compiled model over."""
        request, options = self.request, self.options
        report = Report(request.source.name, options.executor, options.precision)
        report.conditions = list(map(str, self.captured.requirements))
        for index, assembler in enumerate(self.assemblers):
            if tolerances is not None:
                tolerance = tolerances[coarsest_precision(assembler)]
                verifier = Verifier(assembler, trials_for(request, assembler.variant), tolerance)
                self.assemblies[index] = verifier.verified(self.assemblies[index])
                report.agreement += verifier.agreement
            assembly = self.assemblies[index]
            report.engines += assembly.engines
            report.rewrites += assembly.rewrites
            report.fallbacks += assembly.fallbacks
            report.kept_in_float32 += [
                explained(assembler.nodes[key], reason)
                for key, reason in sorted(assembly.overrides.in_float32.items())
                if assembler.nodes[key].op == "call_function"
            ]
        routes = [assembly.route for assembly in self.assemblies]
        return CompiledModel(request.signature, routes, report, request.device)


def _refuse_fallbacks(assemblies: Iterable[Assembly]) -> None:
    fallbacks = dict.fromkeys(each for assembly in assemblies for each in assembly.fallbacks)
    if unwanted := [f"\n  {each}" for each in fallbacks if not each.reason.endswith(ASKED_FOR)]:
        raise PorosError(
            "some ops do not convert; allow fallback, or write converters for them:"
            + "".join(unwanted)
        )
