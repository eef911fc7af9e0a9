"""The pytest plugin: where engines run, JUnit properties, converter coverage, and reproducers.

pytest loads it into every project where poros_py is installed. In a suite that does not use
poros_py it adds no fixture to a test, prints nothing, writes nothing and imports no torch.
"""

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

from poros_py.errors import PorosError
from poros_py.testing.coverage import Coverage
from poros_py.testing.properties import Properties

_VARIABLE = "POROS_EXECUTOR"


class _NotGiven(str):
    """The default executor. Only a suite that names one on its command line is sure to use it."""


def _asked_for(config: pytest.Config) -> str | None:
    executor: str = config.getoption("--poros-executor")
    return None if isinstance(executor, _NotGiven) else executor


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("poros_py")
    group.addoption(
        "--poros-executor",
        choices=("auto", "gpu", "simulator"),
        default=_NotGiven(os.environ.get(_VARIABLE) or "auto"),
        help=f"where engines run; gpu fails if there is none (default: ${_VARIABLE}, or auto)",
    )
    group.addoption(
        "--poros-coverage",
        action="store_true",
        help="print which converters the run used, and which it never did",
    )
    group.addoption(
        "--poros-failures",
        metavar="DIR",
        default="poros-failures",
        help="where a failed check leaves what reproduces it, under the rootdir; "
        "empty for nowhere (default: poros-failures)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "poros_gpu: needs real engines; deselected on the simulator")
    config.pluginmanager.register(Properties(config), "poros_py.properties")
    if config.getoption("--poros-coverage"):
        config.pluginmanager.register(Coverage(config), "poros_py.coverage")
    if executor := _asked_for(config):
        environment = pytest.MonkeyPatch()
        environment.setenv(_VARIABLE, executor)
        config.add_cleanup(environment.undo)
        if executor == "gpu":
            _runs_on_gpu()


def pytest_report_header(config: pytest.Config) -> list[str]:
    executor = _asked_for(config)
    return [f"poros_py executor: {executor}"] if executor else []


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    needing = [item for item in items if item.get_closest_marker("poros_gpu")]
    if needing and not _runs_on_gpu():
        config.hook.pytest_deselected(items=needing)
        items[:] = [item for item in items if not item.get_closest_marker("poros_gpu")]


def pytest_collection_finish(session: pytest.Session) -> None:
    """Spreads pytest-xdist's workers over the GPUs."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and _uses_poros(session):
        import torch

        if torch.cuda.device_count() > 1:
            torch.cuda.set_device(gpu_for_worker(worker, torch.cuda.device_count()))


def gpu_for_worker(worker: str, gpus: int) -> int:
    """The index of a worker's GPU. pytest-xdist names its workers gw0, gw1 and so on."""
    return int(worker.removeprefix("gw")) % gpus


def _uses_poros(session: pytest.Session) -> bool:
    """Whether the suite uses poros_py.

    `import poros_py` alone loads nothing more than this plugin has, so modules are looked at.
    """
    if _asked_for(session.config) or "poros_py.graph" in sys.modules:
        return True
    package = sys.modules["poros_py"]
    modules = {getattr(item, "module", None) for item in session.items} - {None}
    return any(value is package for each in modules for value in vars(each).values()) or any(
        "poros_device" in getattr(item, "fixturenames", ()) for item in session.items
    )


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[Any]
) -> Generator[None, Any, None]:
    """Writes the folder that reproduces a failed check."""
    report = (yield).get_result()
    root = item.config.getoption("--poros-failures")
    if report.failed and call.excinfo and root and "poros_py.testing.reproducing" in sys.modules:
        from poros_py.testing.reproducing import leave_folder

        project = item.config.rootpath
        if note := leave_folder(call.excinfo.value, project / root, project, item.nodeid):
            report.sections.append(("poros_py", note))


@pytest.fixture(scope="session")
def poros_device() -> str:
    """Where this worker's engines run: "cuda", or "cpu" on the simulator."""
    return "cuda" if _runs_on_gpu() else "cpu"


def _runs_on_gpu() -> bool:
    import torch

    from poros_py.runtime.device import usable_gpu

    executor = os.environ.get(_VARIABLE)
    if executor == "gpu":
        try:
            usable_gpu(torch.device("cpu"))
        except PorosError as error:
            raise pytest.UsageError(f"--poros-executor=gpu: {error}") from None
    return executor != "simulator" and torch.cuda.is_available()
