import concurrent.futures
import os

import pytest
import torch
from torch import nn

import poros_py as poros
from poros_py.builder import keys
from poros_py.builder.cache import DiskCache
from poros_py.testing import assert_matches

X = torch.arange(-4.0, 4).reshape(2, 4)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POROS_CACHE_DIR", str(tmp_path / "my cache"))
    monkeypatch.delenv("POROS_CACHE_MB")
    return tmp_path / "my cache"


@pytest.fixture
def builds(folder, built):
    """Compiles without verification, checks the result, and says whether a plan was built."""

    def compile(model, spec=X, expected=None, **options):
        built.clear()
        result = poros.compile(model, (spec,), verify=False, **options)(X)
        assert_matches(result, model(X).detach() if expected is None else expected, max_error=2e-3)
        return bool(built)

    return compile


def test_a_plan_is_reused_until_anything_that_shapes_it_changes(builds, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
    assert builds(model) and not builds(model)
    assert builds(model, cache=False)
    assert builds(model, precision="fp16") and builds(model, precision="tf32")
    for high in (3, 4):
        assert builds(model, poros.Input(min=(1, 4), opt=(2, 4), max=(high, 4)))
    model[0].weight.data[3, 3] += 1
    assert builds(model)
    model[1].negative_slope = 0.5
    assert builds(model) and not builds(model)
    monkeypatch.setattr(keys.trt, "__version__", "1.0")
    assert builds(model)


def test_a_converter_counts_by_what_it_does(builds, scratch_registry, opaque):
    settings = {}
    poros.converter(opaque.default)(lambda net, x: x * settings["factor"])
    for factor, is_new in [(2.0, True), (3.0, True), (2.0, False)]:
        settings["factor"] = factor
        assert builds(lambda x: opaque(x), expected=X * factor) == is_new


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:], lambda _: b""]
)
def test_a_damaged_entry_is_rebuilt(builds, folder, damage):
    builds(torch.sigmoid)
    for entry in folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert builds(torch.sigmoid) and not builds(torch.sigmoid)


def test_a_cache_that_cannot_be_written_only_warns(builds, folder, caplog, monkeypatch):
    folder.write_text("a file")
    assert builds(torch.sigmoid)
    assert "cannot be written" in caplog.text
    monkeypatch.setenv("POROS_CACHE_MB", "much")
    with pytest.raises(poros.PorosError, match="POROS_CACHE_MB is 'much'"):
        builds(torch.sigmoid)


@pytest.mark.poros_gpu
def test_kernels_are_kept_for_other_weights(builds, folder):
    builds(nn.Linear(4, 4))
    assert len(list(folder.iterdir())) == 2
    assert builds(nn.Linear(4, 4))
    assert len(list(folder.iterdir())) == 3


def key(number):
    return f"{number:064x}"


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(tmp_path):
    cache = DiskCache(tmp_path, limit=3500)
    (tmp_path / "notes.txt").write_bytes(bytes(9000))
    (abandoned := tmp_path / f".{'0' * 32}.part").touch()
    for number in range(3):
        cache.put(key(number), bytes(1000))
        os.utime(tmp_path / f"{key(number)}.entry", (number, number))
    os.utime(abandoned, (0, 0))
    cache.get(key(0))
    cache.put(key(3), bytes(1000))
    cache.put(key(4), bytes(4000))
    assert [number for number in range(5) if cache.get(key(number))] == [0, 2, 3]
    assert (tmp_path / "notes.txt").exists() and not abandoned.exists()


def test_writers_and_readers_at_once_see_whole_entries(tmp_path, caplog):
    def churn(worker):
        cache = DiskCache(tmp_path, limit=100_000)  # It holds no state, so it stands for a process.
        for step in range(100):
            cache.put(key(step % 7), bytes([step % 7]) * 20_000)
            assert cache.get(key(worker)) in (None, bytes([worker]) * 20_000)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(6)))
    assert not caplog.text
    assert sum(entry.stat().st_size for entry in tmp_path.iterdir()) <= 100_000
