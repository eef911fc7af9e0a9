"""Writes a network as a script that needs only TensorRT, for a bug report."""

import hashlib
import inspect
import json
import logging
import zlib
from pathlib import Path

import torch

from poros_py import replay
from poros_py.builder.jobs import job_of
from poros_py.builder.keys import Settings, bytes_of
from poros_py.errors import PorosError
from poros_py.files import replacing
from poros_py.network.binding import trt
from poros_py.network.records import NetworkRecord

MAX_KEPT_ELEMENTS = 4096
"""A larger floating-point weight is replaced, so that the script is small and the model private."""

_MAIN = """

def main():
    import ctypes, faulthandler, importlib, json, sys

    faulthandler.enable()
    job, alive = json.loads(JOB), []
    trt = importlib.import_module(job["package"])
    print(f"Seen with {job['package']} {job['version']}: {job['seen']}", flush=True)

    def address_of(held):
        dtype, count, digits = held
        size, given = count * getattr(trt.DataType, dtype).itemsize, bytes.fromhex(digits)
        data = bytearray(given * (size // len(given) + 1))
        alive.append(buffer := (ctypes.c_char * len(data)).from_buffer(data))
        return ctypes.addressof(buffer)

    logger = trt.Logger(trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = network_of(trt, builder, job, address_of)
    print(f"Building {network.num_layers} layers with {trt.__version__}", flush=True)
    plan = builder.build_serialized_network(network, config_of(trt, builder, job))
    if plan is None:
        sys.exit("The build failed")
    print(f"Built a plan of {plan.nbytes} bytes", flush=True)
    if job["loads"] or "--load" in sys.argv:
        engine = trt.Runtime(logger).deserialize_cuda_engine(plan)
        if engine is None or engine.create_execution_context() is None:
            sys.exit("Loading it failed")
        print("Created a context")


if __name__ == "__main__":
    main()
"""

log = logging.getLogger("poros_py")


def write_reproducer(
    folder: Path, network: NetworkRecord, seen: str, settings: Settings | None = None
) -> Path | None:
    """Writes the script and gives its path, or None if records cannot express the network."""
    if network.native is not None:
        log.warning("poros_py: no script can be written for a network with a layer like these")
        return None
    job = job_of(network, settings or Settings(), _digits)
    layers = job.pop("layers")
    del job["timing_cache"]  # A path of this machine.
    job |= {"package": trt.__name__, "version": trt.__version__, "seen": seen}
    job["loads"] = torch.cuda.is_initialized()
    # One layer a line. Each is a string literal, so no name or message can become code.
    lines = [f'{json.dumps(job)[:-1]}, "layers": [', *(f"{json.dumps(x)}," for x in layers)]
    lines[-1] = f"{lines[-1].removesuffix(',')}]}}"
    data = "".join(f"    {line!r}\n" for line in lines)
    script = f"{inspect.getsource(replay)}\n\nJOB = (\n{data})\n{_MAIN}".encode()
    path = folder.expanduser() / f"tensorrt_repro_{hashlib.sha256(script).hexdigest()[:8]}.py"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(script)
    except OSError as error:
        raise PorosError(f"{path} cannot be written ({error.strerror}); choose another") from error
    log.warning("poros_py: wrote %s, which reproduces: %s", path, seen)
    return path


def _digits(weight: torch.Tensor) -> str:
    """The weight in hexadecimal. The script repeats a short stand-in to fill a large one."""
    if weight.is_floating_point() and weight.numel() > MAX_KEPT_ELEMENTS:
        # Seeded by the weight, since TensorRT would merge equal ones.
        seed = torch.Generator().manual_seed(zlib.crc32(bytes_of(weight)))
        weight = (torch.randn(61, generator=seed, device="cpu") / 8).to(weight.dtype)
    return bytes_of(weight).hex()
