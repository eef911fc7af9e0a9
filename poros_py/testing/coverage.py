"""The part of the pytest plugin that prints which converters a run used, and which it never did."""

import textwrap
from collections import defaultdict
from typing import Any

import pytest

from poros_py.errors import PorosError

Row = tuple[str, str, bool]
"""A converter's name, where it is defined, and whether it was used."""

_KEY = "poros_py_converters"
_BUILT_IN = "poros_py.converters."


class Coverage:
    """A converter is used once it has worked on a real network; a trial does not count."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._rows: list[Row] = []
        self._trouble: set[str] = set()

    def pytest_sessionfinish(self) -> None:
        if self._rows:
            return  # This is pytest-xdist's controller, and its workers have answered.
        try:
            self._rows = _converters()
        except PorosError as error:
            self._trouble.add(str(error))
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = self._rows

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if (rows := getattr(node, "workeroutput", {}).get(_KEY)) is None:
            self._trouble.add("a worker crashed, so what it used is missing")
        self._rows += rows or []

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("poros_py converters")
        for line in [*_summary(self._rows), *sorted(self._trouble)]:
            terminalreporter.write_line(line)


def _converters() -> list[Row]:
    import poros_py.converters  # noqa: F401
    from poros_py.network import registry
    from poros_py.network.provenance import definition_of, name_of

    registry.load_entry_points()
    return [
        (name_of(function), definition_of(function), is_used)
        for function, is_used in registry.usage().items()
    ]


def _summary(rows: list[Row]) -> list[str]:
    used = {(name, where) for name, where, is_used in rows if is_used}
    known = sorted({(name, where) for name, where, _ in rows})
    own = [each for each in known if not each[0].startswith(_BUILT_IN)]
    built_in = [each for each in known if each[0].startswith(_BUILT_IN)]
    lines = []
    for title, converters in (("Built-in", built_in), ("Your own", own)):
        lines.append(f"{title}: {len(used.intersection(converters))} of {len(converters)} used")
        for label, is_used in (("used", True), ("never used", False)):
            chosen = [each for each in converters if (each in used) == is_used]
            if converters is own:
                lines += [f"  {label:<11} {name} ({where})" for name, where in chosen]
            else:
                lines += _by_family(label, [name for name, _ in chosen])
    return lines


def _by_family(label: str, names: list[str]) -> list[str]:
    families = defaultdict(list)
    for name in names:
        family, _, function = name.removeprefix(_BUILT_IN).partition(".")
        families[family].append(function)
    return [
        line
        for family, functions in families.items()
        for text in [f"  {label:<11} {family}: {', '.join(functions)}"]
        for line in textwrap.wrap(text, 100, subsequent_indent=" " * 16)
    ]
