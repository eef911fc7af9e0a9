"""A whole model to and from a file."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import safetensors
import torch

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError, first_line
from poros_py.graph.signature import Signature
from poros_py.options import PRECISIONS, Options
from poros_py.overrides import Overrides, Profiles
from poros_py.report import Agreement
from poros_py.saving import graphs
from poros_py.saving.container import read_container, write_container
from poros_py.saving.ops import UnknownOp
from poros_py.saving.programs import SavedProgram, decoded_program, encoded_program, lowering_key
from poros_py.saving.values import decoded, encoded

_DOCUMENT = "model.json"
_ENGINES = "engines/"
_MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError),
    *(StopIteration, TypeError, ValueError, safetensors.SafetensorError),
)


class Saved(NamedTuple):
    captured: CapturedModel
    engines: dict[str, Any]
    """Plans and kernels by their keys."""
    programs: dict[int, SavedProgram]
    """By variant."""
    states: Mapping[int, torch.Tensor]
    """The present value of each tensor of state, by the `id` of its first value in the graphs."""


def write_model(file: BinaryIO, saved: Saved) -> None:
    captured, writer = saved.captured, graphs.GraphWriter()
    signature, options = captured.signature, captured.options
    document = {
        "name": captured.name,
        "signature": {
            "parameters": signature.parameters,
            "positional": signature.positional,
            "ordered": signature.is_ordered,
            "arguments": [[k, graphs.encoded_layout(v)] for k, v in signature.layouts.items()],
            "inputs": [[name, encoded(type)] for name, type in signature.inputs.items()],
            "ranges": graphs.encoded_ranges(signature.ranges),
            "numbers": signature.numbers,
            "defaults": encoded(signature.defaults),
        },
        "options": {
            "precision": options.precision,
            "tolerance": options.tolerance,
            "accumulate_fp32": options.accumulate_fp32,
            "ladder": options.ladder,
            "fallback": options.fallback,
            "torch_ops": sorted(options.torch_ops),
            "cuda_graphs": options.cuda_graphs,
            "workspace_bytes": options.workspace_bytes,
            "min_ops": options.min_ops,
        },
        "variants": [
            {**writer.variant(variant), **_encoded_overrides(overrides)}
            for variant, overrides in zip(captured.variants, captured.overrides, strict=True)
        ],
        "state": [
            [writer.key(first), writer.key(now), first.is_complex()]
            for first in captured.states
            if not (now := saved.states.get(id(first), first)).cpu().equal(first)
        ],
        "conditions": captured.conditions,
        "unused_weights": sorted(captured.unused_weights),
        "returns_on": captured.home.type,
        "verified": None if captured.verified is None else sorted(captured.verified),
        "agreement": [encoded(list(dataclasses.astuple(each))) for each in captured.agreement],
        "lowering_key": (key := lowering_key(options.device)),
        "programs": (programs := list[Any]()),
    }
    for index, program in saved.programs.items() if key else ():
        with contextlib.suppress(PorosError):  # It is lowered again, then.
            programs.append([index, encoded_program(program, lambda x: writer.key(x.value))])
    blobs = {_ENGINES + key: data for key, data in saved.engines.items()}
    blobs[_DOCUMENT] = json.dumps(document, allow_nan=False).encode()
    as_tensors = {k: torch.from_numpy(numpy.frombuffer(v, "u1").copy()) for k, v in blobs.items()}
    write_container(file, writer.tensors | as_tensors)


def read_model(file: BinaryIO, name: str | Path, device: torch.device) -> Saved:
    try:
        tensors = read_container(file, name)
        if "optimized.json" in tensors:
            raise PorosError(
                f"{name} holds the parts that poros.optimize made; "
                "open it with poros.load(path, into=model)"
            )
        document = json.loads(tensors[_DOCUMENT].numpy().tobytes())
        engines = {
            key.removeprefix(_ENGINES): data.numpy().tobytes()
            for key, data in tensors.items()
            if key.startswith(_ENGINES)
        }
        reader = graphs.GraphReader(tensors)
        captured = _captured(document, reader, device)
        key = lowering_key(device)
        listed = document["programs"] if key and document.get("lowering_key") == key else []
        programs = {n: decoded_program(x, captured.overrides[n], reader.tensor) for n, x in listed}
        states = dict(_state(reader, *each) for each in document.get("state", ()))
        return Saved(captured, engines, programs, states)
    except UnknownOp as error:
        raise PorosError(f"{name} cannot be loaded: {error}") from None
    except _MALFORMED as error:
        raise PorosError(
            f"{name} is malformed ({type(error).__name__}: {first_line(error)[:200]}); "
            "save it again"
        ) from error


def _state(reader: graphs.GraphReader, first: str, now: str, is_complex: bool) -> tuple[int, Any]:
    old, new = reader.tensor(first, is_complex), reader.tensor(now, is_complex)
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        raise ValueError(f"{now} is not of the type of {first}")
    return id(old), new


def _captured(document: Any, reader: graphs.GraphReader, device: torch.device) -> CapturedModel:
    given, options, verified = document["signature"], document["options"], document["verified"]
    signature = Signature(given["parameters"], (), {})
    signature.positional = int(given["positional"])
    signature.is_ordered = bool(given.get("ordered", True))  # Version 1 does not say.
    signature.layouts = {name: graphs.decoded_layout(data) for name, data in given["arguments"]}
    signature.inputs = {name: decoded(type) for name, type in given["inputs"]}
    signature.ranges = dict(graphs.decoded_ranges(given["ranges"]))
    signature.numbers = dict(given.get("numbers", {}))  # Version 1 has neither.
    signature.defaults = dict(decoded(given.get("defaults", [])))
    return CapturedModel(
        document["name"],
        signature,
        list(map(reader.variant, document["variants"])),
        list(map(_decoded_overrides, document["variants"])),
        Options.of(
            device,
            executor="gpu" if device.type == "cuda" else "simulator",
            precision=options["precision"],
            tolerance=options.get("tolerance"),
            accumulate_fp32=options.get("accumulate_fp32", False),
            ladder=options.get("ladder", True),
            fallback=options["fallback"],
            torch_ops=options["torch_ops"],
            cuda_graphs=options["cuda_graphs"],
            workspace_bytes=options["workspace_bytes"],
            min_ops=options["min_ops"],
        ),
        document["conditions"],
        frozenset(document["unused_weights"]),
        home=device if document["returns_on"] == "cuda" else torch.device("cpu"),
        verified=None if verified is None else frozenset(verified),
        agreement=[Agreement(*decoded(each)) for each in document["agreement"]],
    )


def _encoded_overrides(overrides: Overrides) -> dict[str, Any]:
    return {
        "in_torch": sorted(overrides.in_torch.items()),
        "in_float32": sorted(overrides.in_float32.items()),
        "skipped_rewrites": sorted(overrides.skipped_rewrites),
        "cuts": sorted(overrides.cuts.items()),
        "in_tf32": sorted(overrides.in_tf32),
        "accumulation": overrides.accumulation,
        "precision": overrides.precision,
        "precision_reason": overrides.precision_reason,
        "profiles": encoded(overrides.profiles._asdict()),
    }


def _decoded_overrides(data: Any) -> Overrides:
    if data.get("precision") not in PRECISIONS:
        raise ValueError(f"{data['precision']!r} is no precision")
    return Overrides(
        dict(data["in_torch"]),
        dict(data["in_float32"]),
        frozenset(data["skipped_rewrites"]),
        cuts=dict(data.get("cuts", ())),  # Version 1 has none of the rest.
        in_tf32=frozenset(data.get("in_tf32", ())),
        accumulation=str(data.get("accumulation", "")),
        precision=data.get("precision"),
        precision_reason=str(data.get("precision_reason", "")),
        profiles=Profiles(**decoded(data["profiles"])) if "profiles" in data else Profiles(),
    )
