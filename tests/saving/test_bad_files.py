import io
import json
import os
import random
import resource
import signal
import time
import tracemalloc

import pytest
import torch

import poros_py as poros
from poros_py.builder.cache import DiskCache
from poros_py.saving import container

KEY = "0" * 64


@pytest.fixture(scope="module")
def compiled():
    return poros.compile(torch.nn.Linear(4, 4), (poros.Input(min=(1, 4), max=(6, 4)),))


@pytest.fixture
def path(compiled, tmp_path):
    compiled.save(tmp_path / "model.poros")
    return tmp_path / "model.poros"


def damaged(data, generator):
    # Half of the damage is to the header and the index, which are a small part of the file.
    at = generator.randrange(generator.choice([64, 1000, len(data), len(data)]))
    return generator.choice(
        [
            data[:at],
            data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :],
            data[:at] + bytes(255 - byte for byte in data[at : at + 8]) + data[at + 8 :],
            data[:at] + data[at + 1 :],
            data + data[: at + 1],
        ]
    )


def test_a_thousand_damaged_files_are_refused_quickly_and_in_little_memory(path):
    data, generator = path.read_bytes(), random.Random(0)
    tracemalloc.start()
    try:
        for _ in range(1000):
            path.write_bytes(damaged(data, generator))
            start = time.process_time()
            with pytest.raises(poros.PorosError, match=r"model\.poros"):
                poros.load(path)
            assert time.process_time() - start < 5
        assert tracemalloc.get_traced_memory()[1] < 10 * len(data) + 2**23
    finally:
        tracemalloc.stop()


def edit(path, change):
    """As someone would who knows the format, so that the checksum holds."""
    tensors = container.read_container(io.BytesIO(path.read_bytes()), path)
    document = json.loads(tensors["model.json"].numpy().tobytes())
    change(document, next(n for n in document["variants"][0]["graph"] if n["kind"] == "call"))
    tensors["model.json"] = torch.tensor(list(json.dumps(document).encode()), dtype=torch.uint8)
    with path.open("wb") as file:
        container.write_container(file, tensors)


@pytest.mark.parametrize(
    "name",
    [
        *("os.system", "builtins.eval", "_operator.attrgetter", "load_library", "aten.relu.op"),
        *(
            "aten.relu.__call__",
            "aten.from_file.default",
            "aten.save.default",
            "aten._print.default",
        ),
        *(
            "aten.add.int",
            "debugprims.load_tensor.default",
            "higher_order.wrap",
            "ours.absent.default",
        ),
    ],
)
def test_an_op_name_resolves_only_to_a_tensor_op(path, name):
    edit(path, lambda _, call: call.update(op=name))
    with pytest.raises(poros.PorosError, match="is no tensor op"):
        poros.load(path)


@pytest.mark.parametrize(
    "argument",
    [
        {"torch": "load"},
        {"node": "absent"},
        {"expression": "__import__('os')"},
        {"expression": ["sympy.Add", "1 + 1"]},
        {"expression": ["sympy.sympify", True]},
        {"pickle": ""},
    ],
    ids=str,
)
def test_a_value_of_no_known_kind_is_refused(path, argument):
    edit(path, lambda _, call: call["args"].append(argument))
    with pytest.raises(poros.PorosError, match="is malformed"):
        poros.load(path)


def test_other_files_are_named_for_what_they_are(path, compiled, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 3)
        compiled.save(path)
    with pytest.raises(poros.PorosError, match=r"format version 3.*upgrade"):
        poros.load(path)
    torch.jit.script(torch.nn.ReLU()).save(path)
    with pytest.raises(poros.PorosError, match="by Baidu's Poros"):
        poros.load(path)
    for absent in (path.parent, path / "below", path.with_name("absent")):
        with pytest.raises(poros.PorosError, match="cannot be read"):
            poros.load(absent)
    with pytest.raises(poros.PorosError, match="cannot be written"):
        compiled.save(path.parent / "absent" / "model.poros")


@pytest.fixture
def little_room():
    """Writes fail after 1,000 bytes, as they do on a full disk."""

    def during(write):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return during


def test_a_full_disk_loses_nothing(path, compiled, little_room, monkeypatch):
    before, cache = path.read_bytes(), DiskCache(path.parent / "cache", 10**6)
    cache.put(KEY, b"old")
    with pytest.raises(poros.PorosError, match="what was there is unchanged"):
        little_room(lambda: compiled.save(path))
    monkeypatch.setattr("poros_py.builder.cache.log.disabled", True)
    little_room(lambda: cache.put(KEY, bytes(5000)))
    assert (path.read_bytes(), cache.get(KEY)) == (before, b"old")
    assert not list(path.parent.rglob("*.part"))


@pytest.mark.parametrize("what", ["save", "cache"])
def test_a_process_killed_in_a_write_loses_nothing(path, what):
    compiled = poros.load(path, executor="simulator")
    before, cache = path.read_bytes(), DiskCache(path.parent / "cache", 10**6)
    cache.put(KEY, b"old")
    if (child := os.fork()) == 0:
        try:
            signal.signal(
                signal.SIGXFSZ, signal.SIG_DFL
            )  # The write that passes the limit kills it.
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
            compiled.save(path) if what == "save" else cache.put(KEY, bytes(5000))
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGXFSZ
    assert [each.stat().st_size for each in path.parent.rglob("*.part")] == [1000]
    assert (path.read_bytes(), cache.get(KEY)) == (before, b"old")
