"""The module that `compile` returns."""

from collections.abc import Sequence
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.guards import all_hold, first_broken
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Sizes
from poros_py.report import Report
from poros_py.runtime.route import Route

MAX_REMEMBERED_SHAPES = 1024


class CompiledModel(torch.nn.Module):
    """Is called as its source is. Results are on the device of the inputs, and are the caller's."""

    def __init__(
        self, signature: Signature, routes: Sequence[Route], report: Report, home: torch.device
    ) -> None:
        super().__init__()
        self.report = report
        self.training = False
        self._signature = signature
        self._routes = tuple(routes)
        self._home = home
        self._chosen: dict[Any, tuple[Route, Sizes]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self._signature.flatten(args, kwargs)
        key = tuple([(t.shape, t.dtype) if isinstance(t, torch.Tensor) else None for t in tensors])
        route, sizes = self._chosen.get(key) or self._choose(key, tensors)
        return route(tensors, sizes, home_of(tensors, self._home))

    def _choose(self, key: Any, tensors: Sequence[Any]) -> tuple[Route, Sizes]:
        sizes = self._signature.sizes(tensors)
        route = next((each for each in self._routes if all_hold(each.guards, sizes)), None)
        if route is None:
            broken = first_broken([each.guards for each in self._routes], sizes)
            values = ", ".join(f"{s} is {sizes[s]}" for s in sizes if s in broken.condition.atoms())
            raise PorosError(f"the model needs {broken}, but {values}; pass sizes that meet it")
        if len(self._chosen) >= MAX_REMEMBERED_SHAPES:
            self._chosen.clear()
        self._chosen[key] = route, sizes
        return route, sizes

    def extra_repr(self) -> str:
        report = self.report
        return f"{report.model}, engines={len(report.engines)}, fallbacks={len(report.fallbacks)}"


def home_of(tensors: Sequence[torch.Tensor], default: torch.device) -> torch.device:
    """The inputs' device. PyTorch lets a CPU scalar go along with GPU tensors, so a GPU wins."""
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.device
    return tensors[0].device if tensors else default
