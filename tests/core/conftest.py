import pytest

from poros_py.compiler import Compilation


@pytest.fixture
def builds(monkeypatch):
    """The overrides of each build."""
    seen, attempt = [], Compilation._attempt

    def counted(self, asked):
        seen.extend(asked.values())
        return attempt(self, asked)

    monkeypatch.setattr(Compilation, "_attempt", counted)
    return seen
