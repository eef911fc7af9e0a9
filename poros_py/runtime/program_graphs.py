"""One CUDA graph over a program's engines and the PyTorch ops between them."""

import logging
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from poros_py.errors import PorosError
from poros_py.graph.torch_private import OpOverload, current_stream_handle, storage_id
from poros_py.program import Program
from poros_py.runtime.context import is_plain
from poros_py.runtime.cuda import CudaGraph, copy_bytes
from poros_py.runtime.engine import Engine
from poros_py.runtime.execution_pool import (
    BYTES_PER_LAYER,
    CALLS_BEFORE_REPLAY,
    COPIED_BYTES_PER_LAYER,
    MAX_FAILED_RECORDINGS,
    ExecutionPool,
)

LARGE_BYTES = 2**20
"""A larger input that keeps coming at one address is read there, and not copied."""
MAX_GRAPHS_PER_SHAPE = 4
_LAYERS_PER_STEP = 8
"""A step takes the host about as long as this many of an engine's layers."""
_MAX_COUNTED = 1024
_ON_THE_HOST = (
    torch.Tag.nondeterministic_seeded,
    torch.Tag.dynamic_output_shape,
    torch.Tag.data_dependent_output,
)
# The kernels of solvers and FFTs read plans and pointers that the host later frees.
_UNRECORDABLE = (
    *("linalg", "fft", "cholesky", "svd", "lu_", "solve", "inverse", "det", "geqrf", "qr"),
    *("stft", "ctc_loss", "as_strided"),
)

Run = Callable[[Sequence[torch.Tensor]], list[Any]]

log = logging.getLogger("poros_py")


def can_record(program: Program) -> bool:
    """Whether the program has an engine, and no op of it decides anything on the host."""

    def is_recordable(op: Any) -> bool:
        if not isinstance(op, OpOverload):
            return type(op) is int or op is operator.getitem
        return (
            op.namespace in ("aten", "prims")
            and not any(tag in op.tags for tag in _ON_THE_HOST)
            and not any(word in op.__name__ for word in _UNRECORDABLE)
        )

    return bool(program.engines) and all(is_recordable(step.op) for step in program.block.steps)


class _Graph:
    """A program's call at one shape. The inputs in `addresses` are used where they lie."""

    def __init__(
        self,
        run: Run,
        inputs: Sequence[torch.Tensor],
        addresses: dict[int, int],
        pool: ExecutionPool,
        own_bytes: int,
    ) -> None:
        self._addresses, self._device, self.own_bytes = addresses, pool.device, own_bytes
        memory, stream = pool.for_torch_ops
        results: list[Any] = []
        with (
            memory.allocating(),
            torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, pool.device)),
        ):
            with torch.inference_mode(False):
                self._buffers = {
                    index: torch.empty(each.shape, dtype=each.dtype, device=pool.device)
                    for index, each in enumerate(inputs)
                    if index not in addresses
                }
            stream.wait()
            ours = [self._buffers.get(index, each) for index, each in enumerate(inputs)]
            self._graph = CudaGraph(stream, lambda: results.extend(run(ours)))
        places = {id(each): index for index, each in enumerate(ours)}
        self._returned = {n: places[id(x)] for n, x in enumerate(results) if id(x) in places}
        self._results = [None if id(each) in places else each for each in results]

    def accepts(self, inputs: Sequence[torch.Tensor]) -> bool:
        return all(
            inputs[index].data_ptr() == address and is_plain(inputs[index], self._device)
            for index, address in self._addresses.items()
        )

    def __call__(self, inputs: Sequence[torch.Tensor], stream: int) -> list[Any]:
        for index, ours in self._buffers.items():
            if is_plain(theirs := inputs[index], self._device):
                copy_bytes(ours.data_ptr(), theirs.data_ptr(), ours.nbytes, stream)
            else:
                ours.copy_(theirs)
        self._graph.launch(stream)
        tensors = {id(each): each for each in self._results if isinstance(each, torch.Tensor)}
        copies = {key: each.clone() for key, each in tensors.items()}
        results = [copies.get(id(each), each) for each in self._results]
        for place, index in self._returned.items():
            results[place] = inputs[index]
        return results


@dataclass
class _Shape:
    """The graphs for one shape of call, and the calls since the last one was recorded."""

    graphs: deque[_Graph] = field(default_factory=lambda: deque(maxlen=MAX_GRAPHS_PER_SHAPE))
    misses: int = 0
    addresses: dict[int, int] = field(default_factory=dict)
    """Of the inputs that have not moved in those calls."""


class ProgramGraphs:
    """Replays the calls that keep coming, and runs the rest step by step."""

    def __init__(self, program: Program, engines: Sequence[Engine]) -> None:
        self._engines, self._pool = engines, engines[0].pool
        self._written = program.written_inputs
        self._layers = sum(spec.layers for spec in program.engines)
        self._layers += _LAYERS_PER_STEP * len(program.block.steps)
        self._shapes: dict[Any, _Shape] = {}
        self._failures = 0

    def __call__(self, run: Run, inputs: Sequence[torch.Tensor], is_opt: bool) -> list[Any]:
        pool, index = self._pool, self._pool.device.index
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return self(run, inputs, is_opt)
        if torch.cuda.is_current_stream_capturing() or not all(
            each.gpu and each.gpu.records and each.observer is None for each in self._engines
        ):
            return run(inputs)
        with pool.lock:
            shape = self._shape(inputs)
            for graph in shape.graphs:
                if graph.accepts(inputs):
                    return self._replay(graph, inputs)
            if self._is_due(shape, inputs, is_opt):
                # This run sets the contexts' shapes and loads the kernels, as a capture cannot.
                results = run(inputs)
                self._record(shape, run, inputs, results)
                return results
        return run(inputs)

    def _shape(self, inputs: Sequence[torch.Tensor]) -> _Shape:
        key = tuple([each.shape for each in inputs])
        if key not in self._shapes:
            if len(self._shapes) >= _MAX_COUNTED:
                self._shapes = {k: each for k, each in self._shapes.items() if each.graphs}
            self._shapes[key] = _Shape()
        return self._shapes[key]

    def _replay(self, graph: _Graph, inputs: Sequence[torch.Tensor]) -> list[Any]:
        stream = current_stream_handle(self._pool.device.index)
        self._pool.begin(stream)
        try:
            torch.autograd.graph.increment_version([inputs[index] for index in self._written])
            return graph(inputs, stream)
        finally:
            self._pool.end(stream)

    def _is_due(self, shape: _Shape, inputs: Sequence[torch.Tensor], is_opt: bool) -> bool:
        """Counts a call that no graph serves. Inputs that are written to must stay in place."""
        if self._failures >= MAX_FAILED_RECORDINGS:
            return False
        if is_opt and not self._written:
            return True
        now = {
            index: each.data_ptr()
            for index, each in enumerate(inputs)
            if (index in self._written or each.nbytes > LARGE_BYTES)
            and is_plain(each, self._pool.device)
        }
        stayed = dict(now.items() & shape.addresses.items())
        if not shape.misses or not stayed.keys() >= {*self._written}:
            shape.misses, stayed = 0, now
        shape.misses, shape.addresses = shape.misses + 1, stayed
        return shape.misses >= CALLS_BEFORE_REPLAY

    def _record(
        self, shape: _Shape, run: Run, inputs: Sequence[torch.Tensor], results: Sequence[Any]
    ) -> None:
        pool, addresses = self._pool, shape.addresses
        shape.misses, shape.addresses = 0, {}
        given = set(map(id, inputs))
        made = [x for x in results if isinstance(x, torch.Tensor) and id(x) not in given]
        copied = [*made, *(x for index, x in enumerate(inputs) if index not in addresses)]
        size = sum(each.nbytes for each in copied)
        own_bytes = size + BYTES_PER_LAYER * self._layers
        if (
            set(map(storage_id, made)) & set(map(storage_id, inputs))  # A copy is no view.
            or size > COPIED_BYTES_PER_LAYER * self._layers
            or not (len(shape.graphs) == MAX_GRAPHS_PER_SHAPE or pool.has_room(own_bytes))
        ):
            return
        torch.cuda.current_stream().synchronize()
        reserved = torch.cuda.memory_reserved()
        try:
            graph = _Graph(run, inputs, addresses, pool, own_bytes)
        except (PorosError, RuntimeError) as error:
            log.debug("A program's CUDA graph cannot be recorded: %s", error)
            self._failures += 1
            return
        graph.own_bytes += max(torch.cuda.memory_reserved() - reserved - size, 0)
        shape.graphs.appendleft(graph)
        pool.graphs.add(graph)
