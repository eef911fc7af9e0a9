"""One part of a model as TensorRT runs it, or as the simulator says that it would."""

from collections.abc import Callable, Sequence

import sympy
import torch

from poros_py.graph.symbols import Sizes
from poros_py.network.network import Network
from poros_py.network.plan import build_plan
from poros_py.runtime.gpu import GpuEngine
from poros_py.simulator import Simulation

Observer = Callable[["Engine", Sequence[torch.Tensor], Sequence[torch.Tensor]], None]


class Engine:
    def __init__(self, net: Network, device: torch.device, keep_simulation: bool) -> None:
        # Built even for the simulator: what TensorRT refuses must fail without a GPU too.
        self.plan = build_plan(net)
        self.layers: int = net.raw.num_layers
        self.observer: Observer | None = None
        """Is shown the inputs and outputs of each call."""
        self._carried: tuple[sympy.Symbol, ...] = tuple(net.sizes.carried)
        self._dtypes = [x.dtype for x in net.inputs]
        self._device = device
        is_real = device.type == "cuda"
        simulated = keep_simulation or not is_real
        self.simulation = Simulation(net.raw, net.weights) if simulated else None
        run = GpuEngine(self.plan, device) if is_real else self.simulation
        assert run is not None
        self._run = run

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        carriers = [
            torch.empty(sizes[symbol], dtype=torch.bool, device=self._device)
            for symbol in self._carried
        ]
        # A few of PyTorch's kernels give another dtype than they were traced with.
        given = zip((*tensors, *carriers), self._dtypes, strict=True)
        inputs = [x if x.dtype == dtype else x.to(dtype) for x, dtype in given]
        outputs: Sequence[torch.Tensor] = self._run(inputs)
        if self.observer is not None:
            self.observer(self, inputs, outputs)
        return outputs
