import gc
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from poros_py.builder import plans, workers
from poros_py.network import registry

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


_LINES = Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines()
_SLOW = re.compile(
    "|".join(re.escape(x).replace(r"\*", ".*") for x in _LINES if x and not x.startswith("#"))
)


def pytest_itemcollected(item):
    """Marks the tests that slow.txt lists."""
    name = item.nodeid.removeprefix("tests/")
    if _SLOW.fullmatch(name) or _SLOW.fullmatch(name.partition("[")[0]):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spares each full garbage collection the objects of PyTorch, Paddle and the test cases."""
    gc.freeze()


@torch.library.custom_op("poros_tests::opaque", mutates_args=())
def _opaque(x: torch.Tensor) -> torch.Tensor:
    return x * 3 + 1


_opaque.register_fake(torch.empty_like)


@pytest.fixture
def opaque():
    """An op with no converter and no decomposition."""
    return torch.ops.poros_tests.opaque


@pytest.fixture(scope="session", autouse=True)
def _no_cache():
    """Every test builds its engines, and none touches the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POROS_CACHE_MB", "0")
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def built(monkeypatch):
    """The networks that are built from now on. Its `refuses` picks those that are to fail."""

    class Built(list):
        refuses = staticmethod(lambda network: False)

        def layers(self, kind):
            return sum(layer.type == kind for network in self for layer in network.layers)

    def build(builder, networks):
        seen.extend(networks)
        for index, plan in real(builder, networks):
            yield index, workers.refusal("no kernel") if seen.refuses(networks[index]) else plan

    seen, real = Built(), plans.Builder._built
    monkeypatch.setattr(plans.Builder, "_built", build)
    return seen


@pytest.fixture
def scratch_registry(monkeypatch):
    """Converters that the test registers go when it ends."""
    monkeypatch.setattr(registry, "_from_users", dict(registry._from_users))
