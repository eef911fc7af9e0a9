"""OpInfo samples as functions of tensors, with fixed or dynamic shapes."""

import functools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import op_database, pytree


def entry_names() -> list[str]:
    """The entries that matter for inference."""
    return resources.files(__package__).joinpath("entries.txt").read_text("utf-8").split()


@functools.cache
def all_entries() -> dict[str, Any]:
    try:
        return {entry.full_name: entry for entry in op_database()}
    except ImportError as error:
        raise PorosError(f"OpInfo needs {error.name}; run: pip install {error.name}") from error


def find_entry(name: str) -> Any:
    if name not in all_entries():
        raise PorosError(f"PyTorch's OpInfo has no entry {name!r}; name one such as 'max.binary'")
    return all_entries()[name]


@dataclass(frozen=True)
class Case:
    entry: Any
    index: int
    sample: Any

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self._flat[0] if isinstance(leaf, torch.Tensor)]

    @functools.cached_property
    def _flat(self) -> Any:
        return pytree.tree_flatten((self.sample.input, self.sample.args, self.sample.kwargs))

    def __call__(self, *tensors: torch.Tensor) -> Any:
        leaves, tree = self._flat
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, tree)
        return self.entry.op(first, *args, **kwargs)

    def run(self, tensors: Sequence[torch.Tensor]) -> Any:
        """PyTorch's own result, or None where it has none."""
        try:
            with torch.no_grad():
                return self(*(tensor.clone() for tensor in tensors))
        except Exception:
            return None

    def dynamic_input(self) -> list[Input]:
        """The inputs with every size that PyTorch lets shrink made to vary, equal sizes together.

        Only shrinking keeps a sample valid: its indices unique, its boundaries sorted.
        """
        sizes = {size for tensor in self.tensors for size in tensor.shape if size > 1}
        if self.entry.full_name.endswith("pad.circular") and min(self.sample.args[0]) < 0:
            sizes = set()  # Once all is cropped away, PyTorch pads with uninitialised memory.
        # A covariance of too few observations is a rounding error divided by 0.
        fewest = 3 if self.entry.name in ("cov", "corrcoef") else 1
        return shrinkable(self.tensors, sizes, self.run, fewest)

    def __str__(self) -> str:
        return f"sample {self.index} ({' '.join(self.sample.summary().split())[:300]})"


def shrinkable(
    tensors: Sequence[torch.Tensor],
    sizes: Iterable[int],
    run: Callable[[list[torch.Tensor]], Any],
    fewest: int = 1,
) -> list[Input]:
    """Inputs in which each of the sizes varies, down to the least for which `run` has a result."""
    on_host = [tensor.cpu() for tensor in tensors]
    least: dict[int, int] = {}
    for size in sorted(size for size in sizes if size > fewest):
        for low in sorted({max(fewest, low) for low in (1, (size + 1) // 2, size - 1)}):
            if run([cropped(each, {**least, size: low}) for each in on_host]) is not None:
                least[size] = low
                break
    return [
        Input(
            min=cropped(tensor, least).shape,
            max=tensor.shape,
            example=tensor,
            names={axis: f"n{size}" for axis, size in enumerate(tensor.shape)},
        )
        for tensor in tensors
    ]


def cropped(tensor: torch.Tensor, sizes: dict[int, int]) -> torch.Tensor:
    """The tensor with each axis whose size is a key cut to that key's value."""
    return tensor[tuple(slice(sizes.get(size, size)) for size in tensor.shape)]


def cases_of(entry: Any, dtype: torch.dtype, device: str, limit: int | None) -> list[Case]:
    """A seeded choice of the entry's samples: the first, the last and a 0-d one come first."""
    if not entry.supports_dtype(dtype, device):
        return []
    with torch.random.fork_rng([] if device == "cpu" else None):
        torch.manual_seed(0)
        samples = list(entry.sample_inputs(device, dtype))
    cases = [Case(entry, index, sample) for index, sample in enumerate(samples)]
    shuffled = random.Random(entry.full_name).sample(cases, len(cases))
    # Samples with empty tensors come last, since they say nothing about what converts.
    filled = [case for case in shuffled if all(tensor.numel() for tensor in case.tensors)]
    scalars = [case for case in filled if any(not tensor.ndim for tensor in case.tensors)]
    ends = sorted(filled, key=lambda case: case.index)
    ordered = {
        case.index: case for case in [*ends[-1:], *scalars[:1], *ends[:1], *filled, *shuffled]
    }
    return sorted(list(ordered.values())[:limit], key=lambda case: case.index)
