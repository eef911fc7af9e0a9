"""`fast.poros`: the report of an optimized model, and its file."""

import dataclasses
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import SafetensorError
from torch import nn

from poros_py import compiled
from poros_py.errors import PorosError, first_line
from poros_py.optimizing.copying import copy_of, modules_of
from poros_py.optimizing.decoding import Decoder
from poros_py.optimizing.digests import digest
from poros_py.optimizing.fingerprint import Fingerprint, first_difference
from poros_py.optimizing.parking import Parked, park
from poros_py.optimizing.parts import Findings, Part, Router
from poros_py.optimizing.report import InPyTorch, Miss, OptimizeReport, PartSummary
from poros_py.saving.container import read_container, write_container
from poros_py.saving.opening import File, reading, writing
from poros_py.saving.values import decoded, encoded

_DOCUMENT = "optimized.json"


class Optimized:
    """Installs the routers in a copy of the model, and becomes its attribute `poros`."""

    def __init__(
        self,
        model: Any,
        routers: Mapping[str, Router],
        in_pytorch: list[InPyTorch],
        verdict: str,
        seconds: dict[str, float],
    ) -> None:
        self._modules, self._routers = modules_of(model), dict(routers)
        self._name, self._identity = type(model).__name__, identity_of(model)
        self._in_pytorch, self._verdict, self._seconds = in_pytorch, verdict, seconds
        left = {each.module for each in in_pytorch}
        for path, router in routers.items():
            router.install()
            if path not in left:
                park(router.module)
        vars(model)["poros"] = self

    @property
    def report(self) -> OptimizeReport:
        """The parts, what stayed in PyTorch and why, and the calls so far."""
        routers = self._routers.items()
        parameters = {id(x): x for each in self._modules.values() for x in each.parameters(False)}
        return OptimizeReport(
            self._name,
            [_summary(path, router, part) for path, router in routers for part in router.parts],
            list(self._in_pytorch),
            [Miss(path, *each) for path, router in routers for each in router.misses.items()],
            self._verdict,
            sum(x.nbytes for x in parameters.values() if type(x) is not Parked),
            sum(x.nbytes for x in parameters.values() if type(x) is Parked),
            dict(self._seconds),
        )

    def save(self, path: File) -> None:
        """Writes one file that `poros.load(path, into=model)` reads.

        At a path, a failed or killed write leaves the old file.
        """
        blobs: dict[str, Any] = {}

        def saved(part: Part) -> dict[str, Any]:
            part.compiled.save(file := io.BytesIO())
            blobs[key := f"parts/{len(blobs)}"] = file.getbuffer()
            decoder, findings = part.decoder and vars(part.decoder), vars(part.findings)
            autocast = encoded(part.autocast)
            return {"file": key, "decoder": decoder, "autocast": autocast, "findings": findings}

        document = {
            "identity": self._identity,
            "modules": {
                name: {
                    "fingerprint": router.fingerprint.__reduce__()[1],
                    "parts": list(map(saved, router.parts)),
                }
                for name, router in self._routers.items()
            },
            "in_pytorch": list(map(dataclasses.astuple, self._in_pytorch)),
            "run": self._verdict,
        }
        blobs[_DOCUMENT] = bytearray(json.dumps(document).encode())
        tensors = {k: torch.from_numpy(numpy.frombuffer(v, "u1")) for k, v in blobs.items()}
        with writing(path) as file:
            write_container(file, tensors)


def _summary(path: str, router: Router, part: Part) -> PartSummary:
    limits = part.compiled._captured.signature.ranges
    return PartSummary(
        path,
        type(router.module).__name__,
        part.decoder is not None,
        {str(k)[len("size(") : -1]: (each.min, each.max) for k, each in limits.items()},
        part.calls,
        report=part.compiled.report,
        **vars(part.findings),
    )


def identity_of(model: Any) -> dict[str, str]:
    """The class of each module, and the digest of each parameter."""
    found = {"the model": type(model).__qualname__}
    for path, module in modules_of(model).items():
        found[path or "the model"] = type(module).__qualname__
        found.update((k, digest(v)) for k, v in module.named_parameters(path, recurse=False))
    return found


def load_into(path: File, model: Any, options: Mapping[str, Any]) -> Any:
    """A copy of the model, with the parts in the file."""
    with reading(path) as (file, name):
        try:
            tensors = read_container(file, name)
        except SafetensorError as error:
            raise PorosError(f"{name} is malformed ({first_line(error)}); save it again") from error
    del file
    if _DOCUMENT not in tensors:
        raise PorosError(f"{name} holds a model that poros.compile made; load it without into=")
    fast = copy_of(model)
    try:
        document = json.loads(tensors[_DOCUMENT].numpy().tobytes())
        _refuse_another(name, first_difference(identity_of(fast), document["identity"]))
        modules, routers = modules_of(fast), {}
        for at, saved in document["modules"].items():
            routers[at] = Router(modules[at], Fingerprint(*saved["fingerprint"]), [])
            difference = routers[at].fingerprint.difference_between_runs(modules[at])
            _refuse_another(name, difference and f"in {at}, " * bool(at) + difference)
        for at, saved in document["modules"].items():
            for each in saved["parts"]:
                routers[at].parts.append(
                    _part(each, tensors.pop(each["file"]), modules[at], options)
                )
        in_pytorch = [InPyTorch(*each) for each in document["in_pytorch"]]
        Optimized(fast, routers, in_pytorch, str(document["run"]), {})
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise PorosError(f"{name} is malformed ({first_line(error)}); save it again") from error
    return fast


def _refuse_another(name: str | Path, difference: str | None) -> None:
    if difference:
        raise PorosError(
            f"{name} was saved for another model or other weights: {difference}; "
            "give the model that was optimized, or call poros.optimize on this one"
        )


def _part(saved: Any, data: torch.Tensor, module: nn.Module, options: Mapping[str, Any]) -> Part:
    gpu = next((each.device for each in module.parameters() if each.is_cuda), None)
    chosen = {**options, "device": gpu if options["device"] is None else options["device"]}
    return Part(
        compiled.load(io.BytesIO(data.numpy().data), **chosen),
        saved["decoder"] and Decoder(**saved["decoder"]),
        decoded(saved["autocast"]),
        Findings(**saved["findings"]),
    )
