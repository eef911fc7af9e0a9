"""The pytest plugin: one option chooses where every test's engines run."""

import os
import sys

import pytest

from poros_py.errors import PorosError

_VARIABLE = "POROS_EXECUTOR"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("poros_py").addoption(
        "--poros-executor",
        choices=("auto", "gpu", "simulator"),
        default=os.environ.get(_VARIABLE) or "auto",
        help="where engines run; gpu fails if there is none (default: auto)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "poros_gpu: needs real engines; deselected on the simulator")
    executor = config.getoption("--poros-executor")
    if executor == "auto":
        return
    environment = pytest.MonkeyPatch()
    environment.setenv(_VARIABLE, executor)
    config.add_cleanup(environment.undo)
    if executor == "gpu":
        try:
            _runs_on_gpu(executor)
        except PorosError as error:
            raise pytest.UsageError(f"--poros-executor=gpu: {error}") from None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    needing = [item for item in items if item.get_closest_marker("poros_gpu")]
    if needing and not _runs_on_gpu(config.getoption("--poros-executor")):
        config.hook.pytest_deselected(items=needing)
        items[:] = [item for item in items if not item.get_closest_marker("poros_gpu")]


def pytest_report_header(config: pytest.Config) -> str:
    return f"poros_py executor: {config.getoption('--poros-executor')}"


def gpu_for_worker(worker: str, gpus: int) -> int:
    """pytest-xdist names its workers gw0, gw1 and so on."""
    return int(worker.removeprefix("gw")) % gpus


@pytest.fixture(scope="session", autouse=True)
def _spread_over_gpus() -> None:
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    # Collection is over, so a suite that has not imported torch has no use for a GPU.
    torch = sys.modules.get("torch")
    if worker and torch is not None and torch.cuda.device_count() > 1:
        torch.cuda.set_device(gpu_for_worker(worker, torch.cuda.device_count()))


@pytest.fixture(scope="session")
def poros_device(request: pytest.FixtureRequest) -> str:
    """Where this worker's engines run: "cuda", or "cpu" on the simulator."""
    return "cuda" if _runs_on_gpu(request.config.getoption("--poros-executor")) else "cpu"


def _runs_on_gpu(executor: str) -> bool:
    import torch

    from poros_py.runtime.device import usable_gpu

    if executor == "gpu":
        usable_gpu(torch.device("cpu"))
    return executor != "simulator" and torch.cuda.is_available()
