"""One part of a model as TensorRT runs it, or as the simulator says that it would."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sympy
import torch

from poros_py.graph.symbols import Sizes
from poros_py.network.network import Network
from poros_py.network.plan import Plan, Settings, build_plan
from poros_py.runtime.context import UnloadablePlan
from poros_py.runtime.execution_pool import ExecutionPool
from poros_py.runtime.gpu import GpuEngine
from poros_py.runtime.keys import Keys, keys_of
from poros_py.runtime.store import Store
from poros_py.simulator import Simulation

Observer = Callable[["Engine", Sequence[torch.Tensor], Sequence[torch.Tensor]], None]


@dataclass(frozen=True)
class Site:
    """Where and how the engines of one model are made."""

    pool: ExecutionPool
    store: Store
    settings: Settings
    cuda_graphs: bool
    keep_simulations: bool


@dataclass(frozen=True)
class Prebuilt:
    """Stands for a network whose plan is at hand, and which needs no size that its inputs lack."""

    keys: Keys
    plan: Plan
    input_dtypes: list[torch.dtype]


class Engine:
    def __init__(self, net: Network | Prebuilt, site: Site) -> None:
        self.observer: Observer | None = None
        """Is shown the inputs and outputs of each call."""
        self.keys: Keys | None
        self.gpu: GpuEngine | None = None
        self.simulation: Simulation | None = None
        self._carried: tuple[sympy.Symbol, ...] = ()
        self._device = site.pool.device
        if isinstance(net, Prebuilt):
            self.keys, self._dtypes = net.keys, net.input_dtypes
            self._load(net.plan, site)
        else:
            self._build(net, site)
        run = self.gpu or self.simulation
        assert run is not None
        self._run: GpuEngine | Simulation = run

    def _build(self, net: Network, site: Site) -> None:
        self._carried, self._dtypes = tuple(net.sizes.carried), [x.dtype for x in net.inputs]
        self.keys = keys_of(net, site.settings, self._device)
        if not self._reuses_plan(net, site):
            # Built even for the simulator: what TensorRT refuses must fail without a GPU too.
            self._load(build_plan(net, site.settings), site)
            if self.keys:
                site.store.put(self.keys.plan, self.plan.data)
        if site.keep_simulations or self.gpu is None:
            self.simulation = Simulation(net.raw, net.weights)

    def _reuses_plan(self, net: Network, site: Site) -> bool:
        if self.keys and (data := site.store.get(self.keys.plan)):
            with contextlib.suppress(UnloadablePlan):
                self._load(Plan.of(net, data), site)
                return True
        return False

    def _load(self, plan: Plan, site: Site) -> None:
        self.plan = plan
        if self._device.type == "cuda":
            key = self.keys.kernels if self.keys else None
            known = site.store.get(key) if key else None
            self.gpu = GpuEngine(plan, site.pool, key, known, site.cuda_graphs)
            if key:
                site.store.put(key, self.gpu.new_kernels)

    def artifacts(self) -> dict[str, bytes]:
        """Its plan and its kernels, by their keys."""
        if self.keys is None:
            return {}
        kernels = self.gpu.kernels() if self.gpu else b""
        return {self.keys.plan: self.plan.data, **({self.keys.kernels: kernels} if kernels else {})}

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        for symbol in self._carried:
            tensors += (torch.empty(sizes[symbol], dtype=torch.bool, device=self._device),)
        # A few of PyTorch's kernels give another dtype than they were traced with.
        given = zip(tensors, self._dtypes, strict=True)
        inputs = [x if x.dtype == dtype else x.to(dtype) for x, dtype in given]
        outputs: Sequence[torch.Tensor] = self._run(inputs)
        if self.observer is not None:
            self.observer(self, inputs, outputs)
        return outputs
