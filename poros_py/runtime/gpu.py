"""A real TensorRT engine, called with torch tensors on the caller's stream."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poros_py.errors import BuildError, PorosError
from poros_py.graph.torch_private import current_stream_handle
from poros_py.program import EngineSpec, Plan
from poros_py.runtime.context import Context, LoadedPlan, Shapes
from poros_py.runtime.cuda import CudaError
from poros_py.runtime.execution_pool import ExecutionPool, Replay
from poros_py.runtime.heap import return_free_pages
from poros_py.runtime.runtime_cache_pool import LoadedKernels, spare_after, take_spare

MAX_REPLAYS = 8
CALLS_BEFORE_REPLAY = 4
COPIED_BYTES_PER_LAYER = 2**18
"""A replay saves about the time that it takes to copy this much."""
MAX_CHANGES_OF_SHAPE = 1000
"""TensorRT-RTX keeps kilobytes of host memory for each one, until the context is deleted.

That is CONTEXT_GROWS_WITH_SHAPES.
"""
_MAX_COUNTED = 1024

log = logging.getLogger("poros_py")


class GpuEngine:
    """Replays CUDA graphs for the opt shape and the most frequent ones, and enqueues the rest.

    TensorRT ties a graph to its context's shapes, so each graph has a context of its own.
    """

    def __init__(self, spec: EngineSpec, plan: Plan, pool: ExecutionPool, replays: bool) -> None:
        key, kernels = plan.kernels_key, plan.kernels
        self._spec = spec
        self._pool = pool
        self._records = replays
        self._replays: dict[Shapes, Replay] = {}
        self._fixed: dict[Shapes, Context] = {}
        """Contexts whose shapes never change, since a caller's CUDA graph may hold their calls."""
        self._calls: Counter[Shapes] = Counter()
        self._threads: set[int] = set()
        self._general: Context | None = None
        self.new_kernels = b""
        """All of its kernels, if loading had to compile any."""
        self._kernels = held = take_spare((key, pool.device)) if kernels else LoadedKernels()
        with self._turn() as stream:
            self._loaded = LoadedPlan(spec, plan, pool.device, held.cache)
            contexts = self._loaded.contexts
            if held.is_due_for_check:
                held.saved_bytes = len(contexts.kernels() if held.loans else kernels or b"")
            self._general = Context(self._loaded)
            if replays:
                self._record(spec.opt_shapes, stream)
            if spec.is_dynamic and self._general is None:
                self._general = Context(self._loaded)
            if held.is_due_for_check and len(now := contexts.kernels()) != held.saved_bytes:
                self.new_kernels = now
        # A cache that had to compile is too large to keep: it holds the compiler's state.
        if kernels and not self.new_kernels:
            held.cache = contexts.cache
            spare_after(self._loaded, (key, pool.device), held)

    def kernels(self) -> bytes:
        """What TensorRT-RTX has compiled for this engine so far."""
        with self._pool.lock:
            return self._loaded.contexts.kernels()

    @contextlib.contextmanager
    def profiled(self, profiler: Any) -> Iterator[Any]:
        """Yields TensorRT's engine. Calls meanwhile report each layer's time, and are slower."""
        with self._turn():
            context = Context(self._loaded)
            context.raw.profiler = profiler
        before = self._general, self._replays, self._fixed, self._records
        self._general, self._replays, self._fixed, self._records = context, {}, {}, False
        try:
            yield self._loaded.engine
        finally:
            self._pool.wait()
            self._general, self._replays, self._fixed, self._records = before

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pool = self._pool
        index = pool.device.index
        if torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return self(inputs)
        shapes: Shapes = tuple([tensor.shape for tensor in inputs])
        stream = current_stream_handle(index)
        with pool.lock:
            if torch.cuda.is_current_stream_capturing():
                return self._lent(shapes).run(inputs, pool.device, stream)
            pool.begin(stream)
            try:
                if self._records and self._spec.is_dynamic:
                    self._count(shapes, stream)
                if replay := self._replays.get(shapes):
                    return replay(inputs, stream)
                return self._context(shapes).run(inputs, pool.device, stream)
            finally:
                pool.end(stream)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[int]:
        pool = self._pool
        with pool.lock, torch.cuda.device(pool.device):
            stream = current_stream_handle(pool.device.index)
            pool.begin(stream)
            try:
                yield stream
            finally:
                pool.end(stream)

    def _context(self, shapes: Shapes) -> Context:
        if shapes in self._fixed:
            return self._fixed[shapes]
        if self._general is None:
            self._general = Context(self._loaded)
        if self._general.shapes != shapes:
            self._pool.wait()
            if self._general.changes_of_shape >= MAX_CHANGES_OF_SHAPE:
                self._general = Context(self._loaded)
                return_free_pages()
            self._general.set_shapes(shapes)
            self._kernels.meet(shapes)
        return self._general

    def _lent(self, shapes: Shapes) -> Context:
        """A context for the caller's own capture, in which one can be neither made nor changed."""
        if shapes not in self._fixed:
            if shapes in self._replays:
                self._fixed[shapes] = self._replays[shapes].context
            elif self._general is not None and self._general.shapes == shapes:
                self._fixed[shapes], self._general = self._general, None
            else:
                raise PorosError(
                    "the model is being captured at shapes that it is not set for; "
                    "call it once at these shapes just before the capture"
                )
        return self._fixed[shapes]

    def _count(self, shapes: Shapes, stream: int) -> None:
        """Records a shape that keeps coming, in place of one that has come far less."""
        calls, replays = self._calls, self._replays
        if len(calls) > _MAX_COUNTED:
            calls.clear()
        calls[shapes] += 1
        if len(self._threads) < 2:
            self._threads.add(threading.get_ident())
        # While a graph is being recorded, another thread's `torch.cuda.synchronize()` would fail.
        if shapes in replays or calls[shapes] % CALLS_BEFORE_REPLAY or len(self._threads) > 1:
            return
        rarest = min(replays, key=calls.__getitem__) if len(replays) >= MAX_REPLAYS else None
        if rarest is not None and calls[shapes] <= 2 * calls[rarest]:
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            self._record(shapes, stream)
        if rarest is not None and shapes in replays:
            evicted = replays.pop(rarest).context
            if self._general is None and rarest not in self._fixed:
                self._general = evicted

    def _record(self, shapes: Shapes, stream: int) -> None:
        context = self._context(shapes)
        replay = Replay(context, self._loaded.input_dtypes)
        pays = replay.copied_bytes <= COPIED_BYTES_PER_LAYER * self._spec.layers
        if not pays or not context.is_capturable(stream):
            return
        try:
            self._pool.record(replay, stream)
        except (CudaError, BuildError) as error:
            log.debug("An engine runs without CUDA graphs: %s", error)
            self._records = False
            return
        self._replays[shapes] = replay
        if context is self._general:
            self._general = None
