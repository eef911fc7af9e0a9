"""examples/serve.py, on a Ray cluster of this machine that has the simulator for its GPUs.

Ray is started only where the loopback is the one network interface, as under `make test-serve`,
because no setting keeps a replica from listening on all of them. The fixture turns off each way
in which this release of Ray reaches outside. Read its source for new ones before raising `RAY`.
"""

import io
import re
import runpy
import shlex
import socket
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
import torch

import poros_py as poros
from poros_py.testing import assert_matches

pytestmark = pytest.mark.slow

RAY = "2.61.0"
ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "scaling.md").read_text(encoding="utf-8")
CLUSTER = """
import ray, sys
small = {"num_cpus": 2, "include_dashboard": False, "object_store_memory": 10**8}
small["resources"] = {"TPU": 0}  # Ray would ask a metadata server about a TPU that it finds.
cluster = ray.init("local", num_gpus=int(sys.argv[1]), _temp_dir=sys.argv[2], **small)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=[0, 2], ids="{} GPUs".format)
def gpus(request, monkeypatch, tmp_path):
    """Starts a cluster that connects to nothing but the loopback, and gives its count of GPUs."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("`make test-serve` runs this, with no network but the loopback")
    if [each.version for each in metadata.distributions(name="ray")][:1] != [RAY]:
        pytest.skip(f"`make test-serve` installs Ray {RAY}")
    # Without a cluster config, Ray asks the clouds' metadata servers where it runs, even with
    # usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    # `ray start` would still report that they are off. `ray.init` does not.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # The node's address is then the loopback, on Linux too, and is not found by a route outside.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or a busy machine starves the replicas.
    monkeypatch.setenv("POROS_EXECUTOR", "simulator")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        command = [sys.executable, "-c", CLUSTER, str(request.param), folder]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as cluster:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            monkeypatch.setenv("RAY_ADDRESS", address)
            yield request.param
            cluster.communicate(timeout=60)


def post(port, body):
    if isinstance(body, torch.Tensor):
        np.save(file := io.BytesIO(), body)
        body = file.getvalue()
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}", body, timeout=120) as response:
            return torch.from_numpy(np.load(io.BytesIO(response.read()))), response.headers
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_requests_are_batched_over_one_replica_for_each_gpu(gpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    model = torch.nn.Conv2d(3, 4, 3).requires_grad_(False)
    poros.compile(model, (poros.Input(min=(1, 3, 8, 8), max=(4, 3, 32, 32)),)).save("model.poros")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    script, *words = shlex.split(re.search(r"^python (examples/serve\.py .*)", PAGE, re.M)[1])
    words += ["--port", str(port), "--wait", "0.5"]
    subprocess.run([sys.executable, ROOT / script, *words], check=True, timeout=300)

    samples = [torch.randn(3, size, size) for size in [8, 8, 8, 16] * 8]
    bad = [torch.randn(3, 64, 64), torch.ones(3, 8, 8).long(), b"", b"not an array"]
    with ThreadPoolExecutor(40) as pool:
        answers = list(pool.map(lambda body: post(port, body), bad + samples))
    assert [status for status, _ in answers[:4]] == [400] * 4
    assert "64" in answers[0][1] and "int64" in answers[1][1]
    for sample, (result, _) in zip(samples, answers[4:], strict=True):
        assert_matches(result, model(sample))
    assert 1 < max(int(headers["X-Batch-Size"]) for _, headers in answers[4:]) <= 4
    used = {headers["X-GPU"] for _, headers in answers[4:]}
    assert used == ({"0", "1"} if gpus else {"none"})

    (client,) = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.M)
    Path("client.py").write_text(client.replace(":8000", f":{port}"))
    names = runpy.run_path("client.py")
    assert_matches(torch.from_numpy(names["result"]), model(torch.from_numpy(names["image"])))
