"""`poros.compile`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from poros_py import progress
from poros_py.compiled import CompiledModel
from poros_py.compiler import Compilation
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.options import Options
from poros_py.runtime.heap import trim_heap
from poros_py.verification.tolerances import TOLERANCES


def compile(
    model: Any,
    inputs: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    precision: str | None = None,
    tolerance: float | None = None,
    accumulate_fp32: bool = False,
    shapes: Sequence[Any] = (),
    ladder: bool = True,
    fallback: bool = True,
    torch_ops: Iterable[Any] = (),
    executor: str = "auto",
    verify: bool = True,
    device: torch.device | str | int | None = None,
    tune: bool = False,
    cuda_graphs: bool = True,
    cache: bool = True,
    checks: bool = False,
    repro_dir: str | os.PathLike[str] | None = None,
) -> CompiledModel:
    """Compiles a model to TensorRT. The result is called as the model is, which is left unchanged.

    Args:
        model: An `nn.Module`, a function, an `ExportedProgram`, a scripted or traced module,
            TorchScript IR text, a Paddle layer, or the path of a saved model.
        inputs: A tuple of example arguments, where a `poros.Input` stands for a tensor whose shape
            varies. It may be left out where the model's file holds examples or fixed shapes.
        kwargs: Example keyword arguments.
        precision: None for the model's own dtypes, "fp32", "tf32", "fp16" or "bf16", or "auto" for
            the fastest that verifies on the examples, with only the ops raised that need it.
        tolerance: The relative L2 error that verification allows in each output. The default is
            1e-2 for "auto", and otherwise depends on the precision.
        accumulate_fp32: Whether fp16 matmuls add in float32, as PyTorch's do. They are a little
            slower. Verification turns it on where that repairs a mismatch.
        shapes: Dynamic shapes to run at static speed, beside the opt shape. Each entry is a shape,
            or a list with one for each input.
        ladder: Whether batch sizes that are powers of two run at static speed too, with other
            calls padded up to them. That is done only where rows are proved independent.
        fallback: Whether PyTorch may run what does not convert; if not, that is an error.
        torch_ops: Ops to keep in PyTorch.
        executor: "gpu", "simulator", or "auto" for the GPU where there is one.
        verify: Whether to compare with the source at the min, opt and max shapes.
        device: The GPU to run on. The default is the model's or its inputs', else the current one.
        tune: Whether to time the model without each rewrite, and with PyTorch's kernels for each
            kind of heavy op, and keep the fastest.
        cuda_graphs: Whether engines replay CUDA graphs.
        cache: Whether plans and kernels are kept on disk for the next time.
        checks: Whether a call raises for a value that PyTorch refuses, such as an index out of
            range. It then waits for the GPU.
        repro_dir: A folder for a standalone script of each network that TensorRT fails on.
    """
    with progress.shown():
        given = CompileInputs.of(model, inputs, kwargs)
        options = Options.of(
            given.nearest_gpu,
            precision=precision,
            tolerance=tolerance,
            accumulate_fp32=accumulate_fp32,
            pins=True,
            shapes=shapes,
            ladder=ladder,
            fallback=fallback,
            torch_ops=torch_ops,
            executor=executor,
            device=device,
            tune=tune,
            cuda_graphs=cuda_graphs,
            cache=cache,
            checks=checks,
            repro_dir=repro_dir,
        )
        options.check_verification(verify)
        tolerances = TOLERANCES if verify else None
        compiled = CompiledModel(
            Compilation.of(given, options, will_verify=verify).finish(tolerances)
        )
    trim_heap()
    return compiled
