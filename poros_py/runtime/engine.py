"""One part of a model as TensorRT runs it, or as the simulator says that it would."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import torch

from poros_py.graph.symbols import Sizes
from poros_py.network.records import NetworkRecord
from poros_py.program import EngineSpec, Plan
from poros_py.report import EngineSummary
from poros_py.runtime.execution_pool import ExecutionPool
from poros_py.runtime.gpu import GpuEngine
from poros_py.runtime.stderr import without_tensorrts_noise
from poros_py.simulator import Simulation

Observer = Callable[["Engine", Sequence[torch.Tensor], Sequence[torch.Tensor]], None]


class Engine:
    """A plan, loaded if the pool's device is a GPU. `network` is kept only to be simulated."""

    def __init__(
        self,
        spec: EngineSpec,
        plan: Plan,
        network: NetworkRecord | None,
        pool: ExecutionPool,
        cuda_graphs: bool,
    ) -> None:
        self.spec, self.plan, self.network = spec, plan._replace(kernels=None), network
        self.observer: Observer | None = None
        """Is shown the inputs and outputs of each call."""
        self.pool = pool
        self._dtypes = [each.dtype for each in spec.inputs.values()]
        self.gpu = _loaded(spec, plan, pool, cuda_graphs) if pool.device.type == "cuda" else None

    @functools.cached_property
    def simulation(self) -> Simulation:
        assert self.network is not None
        return Simulation(self.network, {})

    def summary(self) -> EngineSummary:
        spec = self.spec
        inputs = tuple(map(str, spec.inputs.values()))[: len(spec.inputs) - len(spec.carried)]
        outputs = tuple(map(str, spec.outputs.values()))
        pinned, warm = (
            tuple(map(_described, sorted(each, key=spec.shapes_at)))
            for each in (spec.pinned, spec.warm)
        )
        padded, size = None if spec.batch is None else str(spec.batch), len(self.plan.data)
        return EngineSummary(spec.ops, inputs, outputs, spec.layers, size, pinned, padded, warm)

    def artifacts(self) -> dict[str, bytes]:
        """Its plan and its kernels, by their keys."""
        plan, kernels = self.plan, self.gpu.kernels() if self.gpu else b""
        return {plan.key: plan.data, **({plan.kernels_key: kernels} if kernels else {})}

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        spec, run = self.spec, self.gpu or self.simulation
        for symbol in spec.carried:
            tensors += (torch.empty(sizes[symbol], dtype=torch.bool, device=self.pool.device),)
        # A few of PyTorch's kernels give another dtype than they were traced with.
        given = zip(tensors, self._dtypes, strict=True)
        inputs = [x if x.dtype == dtype else x.to(dtype) for x, dtype in given]
        rung = None if spec.batch is None else spec.rung_for(sizes)
        outputs: Sequence[torch.Tensor]
        if rung is None or rung[spec.batch] == sizes[spec.batch]:
            outputs = run(inputs)
        else:
            padded = run(list(map(_padded, inputs, spec.shapes_at(rung))))
            shapes = [each.shape_at(sizes) for each in spec.outputs.values()]
            outputs = list(map(_cut, padded, shapes))
        if self.observer is not None:
            self.observer(self, inputs, outputs)
        return outputs


def _described(sizes: Sizes) -> str:
    return ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())


def _padded(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The tensor with its first rows again at its end. Zeros might be no valid divisors."""
    for axis, size in enumerate(shape):
        if missing := size - tensor.shape[axis]:
            return torch.cat([tensor, tensor.narrow(axis, 0, missing)], axis).detach()
    return tensor


def _cut(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.narrow_copy(axis, 0, size)
    return tensor


def _loaded(spec: EngineSpec, plan: Plan, pool: ExecutionPool, cuda_graphs: bool) -> GpuEngine:
    """Loads in a thread, since compiling kernels takes seconds in which Ctrl-C would be ignored."""
    result, stream = Future[GpuEngine](), torch.cuda.current_stream(pool.device)

    def load() -> None:
        try:
            with torch.cuda.device(pool.device), torch.cuda.stream(stream):
                result.set_result(GpuEngine(spec, plan, pool, cuda_graphs))
        except BaseException as error:
            result.set_exception(error)

    with without_tensorrts_noise():
        (thread := threading.Thread(target=load, daemon=True)).start()
        thread.join()
    return result.result()
