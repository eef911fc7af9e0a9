"""A whole model to and from a file."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy
import safetensors
import torch

from poros_py.assembly.assembler import Overrides
from poros_py.assembly.recipe import Recipe
from poros_py.assembly.shortcut import Shortcut, lowering_key
from poros_py.errors import PorosError, first_line
from poros_py.graph.signature import Signature
from poros_py.options import Options, checked_precision
from poros_py.report import Agreement
from poros_py.saving import graphs
from poros_py.saving.container import read_container, write_container
from poros_py.saving.ops import UnknownOp
from poros_py.saving.values import decoded, encoded

_DOCUMENT = "model.json"
_ENGINES = "engines/"
_MALFORMED = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError),
    *(StopIteration, TypeError, ValueError, safetensors.SafetensorError),
)


class Saved(NamedTuple):
    recipe: Recipe
    engines: dict[str, bytes]
    """Plans and kernels by their keys."""
    lowering_key: str | None
    shortcuts: dict[int, Shortcut]


def write_model(file: BinaryIO, saved: Saved, states: Mapping[int, torch.Tensor]) -> None:
    recipe, writer = saved.recipe, graphs.GraphWriter(states)
    signature, options = recipe.signature, recipe.options
    document = {
        "name": recipe.name,
        "signature": {
            "parameters": signature.parameters,
            "positional": signature.positional,
            "arguments": [[k, graphs.encoded_layout(v)] for k, v in signature.layouts.items()],
            "inputs": [[name, encoded(type)] for name, type in signature.inputs.items()],
            "ranges": graphs.encoded_ranges(signature.ranges),
        },
        "options": {
            "precision": options.precision,
            "fallback": options.fallback,
            "torch_ops": sorted(options.torch_ops),
            "cuda_graphs": options.cuda_graphs,
            "workspace_bytes": options.workspace_bytes,
            "min_ops": options.min_ops,
        },
        "variants": [
            {**writer.variant(variant), **_encoded_overrides(overrides)}
            for variant, overrides in zip(recipe.variants, recipe.overrides, strict=True)
        ],
        "conditions": recipe.conditions,
        "unused_weights": sorted(recipe.unused_weights),
        "returns_on": recipe.home.type,
        "verified": None if recipe.verified is None else sorted(recipe.verified),
        "agreement": [encoded(list(dataclasses.astuple(each))) for each in recipe.agreement],
        "lowering_key": saved.lowering_key,
        "shortcuts": [[index, encoded(list(each))] for index, each in saved.shortcuts.items()],
    }
    blobs = {_ENGINES + key: data for key, data in saved.engines.items()}
    blobs[_DOCUMENT] = json.dumps(document, allow_nan=False).encode()
    as_tensors = {k: torch.from_numpy(numpy.frombuffer(v, "u1").copy()) for k, v in blobs.items()}
    write_container(file, writer.tensors | as_tensors)


def read_model(file: BinaryIO, name: str | Path, device: torch.device) -> Saved:
    try:
        tensors = read_container(file, name)
        document = json.loads(tensors[_DOCUMENT].numpy().tobytes())
        engines = {
            key.removeprefix(_ENGINES): data.numpy().tobytes()
            for key, data in tensors.items()
            if key.startswith(_ENGINES)
        }
        recipe = _recipe(document, graphs.GraphReader(tensors), device)
        key = lowering_key(device)
        listed = document["shortcuts"] if key and document.get("lowering_key") == key else []
        return Saved(recipe, engines, key, {n: Shortcut(*decoded(each)) for n, each in listed})
    except UnknownOp as error:
        raise PorosError(f"{name} cannot be loaded: {error}") from None
    except _MALFORMED as error:
        raise PorosError(
            f"{name} is malformed ({type(error).__name__}: {first_line(error)[:200]}); "
            "save it again"
        ) from error


def _recipe(document: Any, reader: graphs.GraphReader, device: torch.device) -> Recipe:
    given, options, verified = document["signature"], document["options"], document["verified"]
    signature = Signature(given["parameters"], (), {})
    signature.positional = int(given["positional"])
    signature.layouts = {name: graphs.decoded_layout(data) for name, data in given["arguments"]}
    signature.inputs = {name: decoded(type) for name, type in given["inputs"]}
    signature.ranges = dict(graphs.decoded_ranges(given["ranges"]))
    return Recipe(
        document["name"],
        signature,
        list(map(reader.variant, document["variants"])),
        list(map(_decoded_overrides, document["variants"])),
        Options(
            checked_precision(options["precision"]),
            options["fallback"],
            frozenset(options["torch_ops"]),
            device,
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
    }


def _decoded_overrides(data: Any) -> Overrides:
    skipped = frozenset(data["skipped_rewrites"])
    return Overrides(dict(data["in_torch"]), dict(data["in_float32"]), skipped)
