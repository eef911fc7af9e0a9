"""`poros bench`: latency against eager, and the time by layer."""

from typing import Any

from poros_py.cli import flags
from poros_py.cli.check import Modules
from poros_py.cli.terminal import import_torch, show, working
from poros_py.errors import PorosError


def bench(
    model: flags.Model,
    inputs: flags.Inputs = None,
    precision: flags.PrecisionOption = None,
    torch_ops: flags.TorchOps = None,
    tune: flags.Tune = False,
    as_json: flags.Json = False,
    checks: flags.Checks = False,
    modules: Modules = None,
    tolerance: flags.Tolerance = None,
    accumulate_fp32: flags.AccumulateFp32 = False,
) -> None:
    """Time a model on the GPU against eager PyTorch, and show where the time goes."""
    with working(as_json):
        import_torch()
        import torch

        if not torch.cuda.is_available():
            raise PorosError("timing needs a GPU, and PyTorch finds none; run `poros doctor`")
        from poros_py.cli.models import compilation_of, import_first
        from poros_py.inspection.profile import profile

        gpu = flags.Executor.gpu
        import_first(modules)
        others: dict[str, Any] = {"takes_saved": True, "describes_layers": True, "tune": tune}
        others |= {"checks": checks, "tolerance": tolerance, "accumulate_fp32": accumulate_fp32}
        others |= {"pins": True, "ladder": False}  # Only the opt shape is timed.
        result = profile(compilation_of(model, inputs, precision, gpu, False, torch_ops, **others))
    show(result, as_json)
