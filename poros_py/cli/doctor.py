"""`poros doctor`: what is installed, what is wrong, and how to fix it."""

import dataclasses
import importlib
import os
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from poros_py.cli import flags
from poros_py.cli.terminal import log, show, working
from poros_py.errors import PorosError, first_line
from poros_py.requirements import (
    OPTIONAL_RTX,
    SUPPORTED,
    Version,
    requirement,
    rtx_command,
    rtx_cuda,
    version_of,
)

PADDLE = "3.3.1"
_INSTALL_TORCH = f"run: pip install '{requirement('torch')}'"
_STYLES = {"ok": "green", "note": "yellow", "fault": "bold red"}


def doctor(as_json: flags.Json = False) -> None:
    """Check the versions and the GPU, and run a tiny engine.

    Exits with 1 if something is wrong. Having no GPU is not wrong: the simulator runs engines.
    """
    with working(as_json):
        diagnosis = Diagnosis(list(_examine()))
    show(diagnosis, as_json, diagnosis.is_healthy)


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "fault"]
    detail: str
    mend: str = ""
    """The fix. `--json` gives it under this name."""


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]

    @property
    def is_healthy(self) -> bool:
        return all(each.status != "fault" for each in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"healthy": self.is_healthy, **dataclasses.asdict(self)}

    def __rich_console__(self, *_: Any) -> Iterator[RenderableType]:
        table = Table.grid(Column(), Column(), Column(overflow="fold"), padding=(0, 2))
        for each in self.findings:
            detail = Text("\n".join(filter(None, (each.detail, each.mend))))
            table.add_row(Text(each.status, _STYLES[each.status]), each.subject, detail)
        yield table


def _examine() -> Iterator[Finding]:
    yield Finding("poros_py", "ok", _installed("poros_py") or "not installed; run from its folder")
    yield Finding("Python", "ok", f"{platform.python_version()} on {platform.platform()}")
    yield _paddle()
    log.debug("Importing PyTorch")
    try:
        torch = importlib.import_module("torch")
    except Exception as error:  # A broken install raises ImportError, OSError, ValueError and more.
        yield Finding("PyTorch", "fault", _cause(error), _INSTALL_TORCH)
        found = _installed("tensorrt-rtx") or _installed("tensorrt") or "not installed"
        yield Finding("TensorRT", "note", f"{found}; not tried without PyTorch")
        return
    yield _pytorch(torch)
    log.debug("Importing TensorRT")
    try:
        from poros_py.network.binding import IS_RTX, trt
    except PorosError as error:
        yield _fault("TensorRT", error, torch)
        yield from _gpus(torch, None)
        return
    if IS_RTX:
        yield _rtx(trt.__version__, torch.version.cuda)
    else:
        yield Finding("TensorRT", "note", f"{trt.__version__}; only TensorRT-RTX is tested")
    gpus = list(_gpus(torch, version_of(trt.__version__) if IS_RTX else None))
    yield from gpus
    yield _tiny_engine(torch, "gpu" if any(each.status == "ok" for each in gpus) else "simulator")


def _paddle() -> Finding:
    version = _installed("paddlepaddle") or _installed("paddlepaddle-gpu")
    if version is None:
        return Finding("Paddle", "ok", "not installed; only legacy .pdmodel files need it")
    if version == PADDLE:
        return Finding("Paddle", "ok", version)
    return Finding("Paddle", "note", f"{version}; models are compiled as Paddle {PADDLE} runs them")


def _pytorch(torch: Any) -> Finding:
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    detail, (first, beyond) = f"{torch.__version__} with {build}", SUPPORTED["torch"]
    if first <= version_of(torch.__version__) < beyond:
        return Finding("PyTorch", "ok", detail)
    return Finding("PyTorch", "fault", f"{detail}, which is not supported", _INSTALL_TORCH)


def _rtx(version: str, torchs_cuda: str | None) -> Finding:
    cuda, fix = rtx_cuda(), f"run: {rtx_command(torchs_cuda)}"
    detail = f"RTX {version}" + (f" with CUDA {cuda}" if cuda else "")
    if not SUPPORTED["tensorrt-rtx"][0] <= version_of(version) <= OPTIONAL_RTX:
        return Finding("TensorRT", "fault", f"{detail}, which is not supported", fix)
    if cuda and torchs_cuda and cuda != version_of(torchs_cuda)[0]:
        # A new driver runs both. If this one does not, the engine below is the fault.
        return Finding("TensorRT", "note", f"{detail}, but PyTorch has CUDA {torchs_cuda}", fix)
    if version_of(version) == OPTIONAL_RTX:
        return Finding("TensorRT", "note", f"{detail}, which is tested on the simulator alone")
    return Finding("TensorRT", "ok", detail)


def _gpus(torch: Any, rtx: Version | None) -> Iterator[Finding]:
    from poros_py.runtime.device import check_gpu

    if not torch.cuda.is_available():
        yield _no_gpu(torch.version.cuda)
        return
    for index in range(torch.cuda.device_count()):
        subject, name = f"GPU {index}", torch.cuda.get_device_name(index)
        major, minor = torch.cuda.get_device_capability(index)
        try:
            check_gpu(torch.device("cuda", index), rtx)
        except PorosError as error:
            yield _fault(subject, error, torch)
        else:
            yield Finding(subject, "ok", f"{name}, compute capability {major}.{minor}")


def _no_gpu(cuda: str | None) -> Finding:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if shutil.which("nvidia-smi") is None:
        fix = "for real engines, use a machine with an NVIDIA GPU and its driver"
        return Finding("GPU", "note", "none found, so results are simulated", fix)
    if cuda is None:
        detail = "there is an NVIDIA driver, but this PyTorch was built without CUDA"
        return Finding("GPU", "fault", detail, "install a CUDA build, from pytorch.org")
    if visible is not None:
        detail = f"none visible with CUDA_VISIBLE_DEVICES={visible!r}, so results are simulated"
        return Finding("GPU", "note", detail, "unset it, or set it to a GPU that nvidia-smi lists")
    fix = f"check that nvidia-smi lists a GPU, and a driver for CUDA {cuda} or later"
    return Finding("GPU", "fault", "there is an NVIDIA driver, but PyTorch finds no GPU", fix)


def _tiny_engine(torch: Any, executor: str) -> Finding:
    try:
        from poros_py.api import compile

        model, image = torch.nn.Conv2d(4, 4, 3), torch.randn(1, 4, 8, 8)
        report = compile(model, (image,), fallback=False, executor=executor).report
    except PorosError as error:
        return _fault("Engine", error, torch)
    except Exception as error:
        return Finding("Engine", "fault", _cause(error), "fix any fault above, then reinstall")
    where = "the GPU" if executor == "gpu" else "the simulator"
    error_found = f"{report.agreement[0].max_error:.0e}"
    return Finding("Engine", "ok", f"a convolution builds, and is off by {error_found} on {where}")


def _fault(subject: str, error: PorosError, torch: Any) -> Finding:
    cause, _, fix = str(error).rpartition("; ")
    if "poros doctor" in fix:  # Which would be no help here.
        fix = f"update the NVIDIA driver, and run: {rtx_command(torch.version.cuda)}"
    return Finding(subject, "fault", cause or fix, cause and fix)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
