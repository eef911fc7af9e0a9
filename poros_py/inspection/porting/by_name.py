"""Pairs the weights of a Paddle state dict with those of a port that has the same names."""

import pickle
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch

from poros_py.errors import PorosError, first_line
from poros_py.inspection.porting.by_order import Transfer
from poros_py.inspection.porting.slots import Slot

_RENAMED = {"running_mean": "_mean", "running_var": "_variance", "weight": "scale|_weight"}
_RECURRENT = re.compile(r"weight_(ih|hh|hr)")
_NUMPY = re.compile(r"numpy(\._?core\.(multiarray|numeric))?")


def pair_by_name(
    ours: Mapping[str, torch.Tensor], theirs: Mapping[str, Slot]
) -> Iterator[Transfer]:
    for name, target in theirs.items():
        path, dot, leaf = name.rpartition(".")
        if leaf.startswith("in_proj_"):  # `nn.MultiheadAttention` fuses what Paddle keeps apart.
            options = [[f"{each}_proj.{leaf.removeprefix('in_proj_')}" for each in "qkv"]]
        else:
            options = [[each] for each in _RENAMED.get(leaf, "").split("|") if each]
        for leaves in ([leaf], *options):
            names = [path + dot + each for each in leaves]
            if all(each in ours for each in names):
                sources = [_oriented(each, ours[each], target, len(names)) for each in names]
                joined = torch.cat([torch.atleast_1d(each.upright) for each in sources])
                if Slot(name, target.role, joined).shape == target.shape:
                    yield Transfer(sources, [target])
                break


def _oriented(name: str, value: torch.Tensor, target: Slot, parts: int) -> Slot:
    """The weight as a slot. Paddle's matrices are [in, out], but in its recurrent layers."""
    is_usual = value.ndim == 2 and target.role == "kernel" and not _RECURRENT.search(name)
    usual, other = (Slot(name, target.role, value, each) for each in (is_usual, not is_usual))
    fits_only_turned = value.ndim == 2 and parts == 1 and usual.shape != target.shape
    return other if fits_only_turned else usual


def tensors_of(state: Mapping[Any, Any]) -> dict[str, torch.Tensor]:
    """The state dict's tensors or arrays as PyTorch's, without its table of names."""
    tensors = {}
    for name, value in state.items():
        if isinstance(value, tuple) and len(value) == 2:  # Paddle pickles (name, array).
            value = value[1]
        if isinstance(value, torch.Tensor):
            tensors[str(name)] = value.detach().cpu()
        elif hasattr(value, "__array__"):
            tensor = torch.tensor(array := numpy.asarray(value))
            # NumPy has no bfloat16, so Paddle keeps its bits in a uint16.
            tensors[str(name)] = tensor.view(torch.bfloat16) if array.dtype == "uint16" else tensor
    return tensors


def read_state_dict(path: Path) -> Mapping[Any, Any]:
    """A file that `paddle.save` wrote. It is a pickle, of which only arrays are let through."""
    try:
        with path.open("rb") as file:
            state = _ArraysOnly(file, encoding="latin1").load()
    except OSError as error:
        raise PorosError(f"{path} cannot be read ({error.strerror}); check the path") from error
    except Exception as error:  # A damaged pickle may raise anything.
        raise PorosError(
            f"{path} is no state dict of arrays ({first_line(error)}); "
            "write it with paddle.save(layer.state_dict(), path)"
        ) from error
    if not isinstance(state, Mapping):
        raise PorosError(f"{path} holds a {type(state).__name__}; save a state dict in it")
    return state


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_array = _NUMPY.fullmatch(module) and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
            "scalar",
        )
        plain = ("collections.OrderedDict", "_codecs.encode", "builtins.tuple", "__builtin__.tuple")
        if not is_array and f"{module}.{name}" not in plain:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)
