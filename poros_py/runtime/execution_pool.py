"""What the engines of one model share: the turn to run, and the memory of their CUDA graphs."""

import functools
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import Protocol

import torch

from poros_py.environment import whole_number
from poros_py.runtime.context import ALIGNMENT, Context, is_plain
from poros_py.runtime.cuda import CudaGraph, Event, Stream, copy_bytes, use_device
from poros_py.runtime.torch_private import PrivateMemory

BUDGET_VARIABLE = "POROS_GRAPH_MB"
DEFAULT_BUDGET_MB = 1024
BYTES_PER_LAYER = 2**12
"""An estimate of what a CUDA graph and its context hold, on the host and the GPU together."""
COPIED_BYTES_PER_LAYER = 2**18
"""A replay saves about the time that it takes to copy this much."""
CALLS_BEFORE_REPLAY = 4
MAX_FAILED_RECORDINGS = 3
"""One may be chance, as when another library waits for the whole device meanwhile."""
_FEW = 8


class Recorded(Protocol):
    own_bytes: int
    """What a CUDA graph holds beside the memory that it shares."""


class ExecutionPool:
    """Calls run one after another on the GPU, whatever their streams. Hold `lock` to use it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.memory = torch.empty(0, dtype=torch.uint8)
        self.graphs: weakref.WeakSet[Recorded] = weakref.WeakSet()
        megabytes = whole_number(BUDGET_VARIABLE, "megabytes")
        self._budget = (DEFAULT_BUDGET_MB if megabytes is None else megabytes) * 10**6
        self._ended: Event | None = None
        self._last: tuple[threading.Thread, int] | None = None

    @functools.cached_property
    def for_torch_ops(self) -> tuple[PrivateMemory, Stream]:
        """Where graphs that hold PyTorch's ops are recorded. cuBLAS has scratch for each stream."""
        return PrivateMemory(self.device), Stream(lasts=True)

    def has_room(self, own_bytes: int, shared_bytes: int = 0) -> bool:
        """Whether the budget allows one more graph."""
        held = sum(each.own_bytes for each in self.graphs)
        return held + own_bytes + shared_bytes * (shared_bytes > len(self.memory)) <= self._budget

    def begin(self, stream: int) -> None:
        turn = (threading.current_thread(), stream)
        if turn != self._last or self._ended is None:
            use_device(self.device.index)
            self._ended = self._ended or Event()
            self._ended.hold_back(stream)
            if self.memory.is_cuda:  # Keeps it from being reused too soon, once it is freed.
                self.memory.record_stream(torch.cuda.current_stream(self.device))
            self._last = turn

    def end(self, stream: int) -> None:
        assert self._ended is not None
        self._ended.record(stream)

    def wait(self) -> None:
        """Waits for the last call to end. A queued call may still read its context's settings."""
        if self._ended is not None:
            self._ended.wait()

    def record(self, replay: "Replay", stream: int) -> None:
        """A replay that needs more memory moves the others along with it."""
        moved = [replay]
        if (size := replay.bytes) > len(self.memory):
            # Moving many takes long, so it should be rare.
            if len(self.graphs) > _FEW and self.has_room(0, 2 * size):
                size *= 2
            with torch.inference_mode(False):
                self.memory = torch.empty(size, dtype=torch.uint8, device=self.device)
            moved += [each for each in self.graphs if isinstance(each, Replay)]
        self.wait()
        for each in moved:
            each.record(self.memory, stream)
        self.graphs.add(replay)


class Replay:
    """A context's call at one shape, as a CUDA graph. Inputs are copied in, and outputs out."""

    def __init__(self, context: Context, input_dtypes: Sequence[torch.dtype], layers: int) -> None:
        assert context.shapes is not None
        self.context = context
        self._types = [*zip(context.shapes, input_dtypes, strict=True), *context.outputs]
        self._sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._types]
        self.pays = sum(self._sizes) <= COPIED_BYTES_PER_LAYER * layers
        self.own_bytes = BYTES_PER_LAYER * layers
        padded = (size + -size % ALIGNMENT for size in self._sizes)
        self._starts = list(itertools.accumulate(padded, initial=0))
        self.bytes = self._starts[-1] + context.scratch_bytes

    def record(self, memory: torch.Tensor, stream: int) -> None:
        with torch.inference_mode(False):
            tensors = [
                memory[start : start + size].view(dtype).view(shape)
                for (shape, dtype), start, size in zip(
                    self._types, self._starts, self._sizes, strict=False
                )
            ]
            scratch = memory[self._starts[-1] :]
        memory[: self._starts[-1]].zero_()
        self.context.enqueue(tensors, scratch, stream)  # Its first run sets up what later ones use.
        torch.cuda.current_stream(memory.device).synchronize()
        private = Stream()
        graph = CudaGraph(private, lambda: self.context.enqueue(tensors, scratch, private.handle))
        count = len(tensors) - len(self.context.outputs)
        self._graph, self._memory = graph, memory
        buffers = [(each, each.data_ptr(), each.nbytes) for each in tensors]
        self._device, self._inputs, self._outputs = memory.device, buffers[:count], buffers[count:]

    def __call__(self, inputs: Sequence[torch.Tensor], stream: int) -> list[torch.Tensor]:
        for (ours, address, size), theirs in zip(self._inputs, inputs, strict=True):
            if is_plain(theirs, self._device):
                copy_bytes(address, theirs.data_ptr(), size, stream)
            else:
                ours.copy_(theirs.detach())
        self._graph.launch(stream)
        results = []
        for ours, address, size in self._outputs:
            results.append(result := torch.empty_like(ours))
            copy_bytes(result.data_ptr(), address, size, stream)
        return results
