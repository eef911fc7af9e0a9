"""The part of the pytest plugin that adds where a test ran, and its worst error, to JUnit XML."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from poros_py.observations import Observation, observers

WORST_ERROR = "poros_worst_error"


class Properties:
    """Gives properties to each test that compiled a model, and sums them up for the suite."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._seen: list[Observation] = []
        self._suite: dict[str, set[str]] = {}
        observers.append(self._seen.append)
        config.add_cleanup(lambda: observers.remove(self._seen.append))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._seen and call.when != "setup":
            # JUnit XML takes them from the teardown's report, or from the call's if both fail.
            report.user_properties += properties_of(self._seen).items()
            report.sections = list(_without_trace_records(report.sections))
        if call.when == "teardown":
            self._seen.clear()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Gathers a test's properties.

        Under pytest-xdist, the controller gets here with each worker's reports.
        """
        for name, value in report.user_properties:
            if name in _NAMES:
                self._suite.setdefault(name, set()).add(str(value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        plugins = self._config.pluginmanager.get_plugins()
        for writer in (each for each in plugins if hasattr(type(each), "add_global_property")):
            for name, values in self._suite.items():
                summed = (
                    max(values, key=float) if name == WORST_ERROR else ", ".join(sorted(values))
                )
                writer.add_global_property(name, summed)


_NAMES = ("poros_executor", "poros_gpu", "poros_tensorrt", WORST_ERROR)


def _without_trace_records(sections: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """pytest captures hundreds of empty records from PyTorch's tracer, which bury a failure."""
    for title, text in sections:
        lines = text.splitlines(keepends=True)
        if kept := "".join(line for line in lines if " torch.__trace:" not in line):
            yield title, kept


def properties_of(seen: list[Observation]) -> dict[str, str]:
    import torch

    from poros_py.network.binding import trt

    devices = sorted({each.device for each in seen})
    executors = {"simulator" if device == "cpu" else "gpu" for device in devices}
    gpus = {torch.cuda.get_device_name(device) for device in devices if device != "cpu"}
    errors = [each.max_error for each in seen if each.max_error is not None]
    values = [
        ", ".join(sorted(executors)),
        ", ".join(sorted(gpus)) or "none",
        f"{trt.__name__} {trt.__version__}",
        *([f"{max(errors):.2e}"] if errors else []),
    ]
    return dict(zip(_NAMES, values, strict=False))
