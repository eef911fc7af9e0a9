"""A real TensorRT engine, called with torch tensors on the caller's stream."""

import contextlib
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from poros_py.errors import BuildError, PorosError
from poros_py.graph.torch_private import current_stream_handle
from poros_py.program import EngineSpec, Plan
from poros_py.runtime.context import Context, LoadedPlan, Shapes
from poros_py.runtime.cuda import CudaError
from poros_py.runtime.execution_pool import (
    CALLS_BEFORE_REPLAY,
    MAX_FAILED_RECORDINGS,
    ExecutionPool,
    Replay,
)
from poros_py.runtime.heap import return_free_pages
from poros_py.runtime.runtime_cache_pool import LoadedKernels, spare_after, take_spare
from poros_py.runtime.unwritten_memory import checked_run

MAX_CHANGES_OF_SHAPE = 1000
"""TensorRT-RTX keeps kilobytes of host memory for each one, until the context is deleted.

That is CONTEXT_GROWS_WITH_SHAPES.
"""
_MAX_COUNTED = 1024
_MAX_CHECKED = 8192

log = logging.getLogger("poros_py")


class GpuEngine:
    """Replays CUDA graphs for its opt, pinned, warm and most frequent shapes.

    The rest are enqueued. TensorRT ties a graph to its context's shapes, so each graph has a
    context of its own.
    """

    def __init__(self, spec: EngineSpec, plan: Plan, pool: ExecutionPool, replays: bool) -> None:
        key, kernels = plan.kernels_key, plan.kernels
        self._spec = spec
        self._pool = pool
        self.records = replays
        self._failures = 0
        self._replays: dict[Shapes, Replay] = {}
        self._fixed: dict[Shapes, Context] = {}
        """Contexts whose shapes never change: pinned, warm, or lent to a larger CUDA graph."""
        self._calls: Counter[Shapes] = Counter()
        self._checked: set[Shapes] = set()
        """Those of the other shapes that have passed `checked_run`."""
        self._general: Context | None = None
        self.new_kernels = b""
        """All of its kernels, if loading had to compile any."""
        self._kernels = held = take_spare((key, pool.device)) if kernels else LoadedKernels()
        with self._turn() as stream:
            self._loaded = LoadedPlan(spec, plan, pool.device, held.cache)
            contexts = self._loaded.contexts
            if held.is_due_for_check:
                held.saved_bytes = len(contexts.kernels() if held.loans else kernels or b"")
            self._prepare(stream)
            if held.is_due_for_check and len(now := contexts.kernels()) != held.saved_bytes:
                self.new_kernels = now
        # A cache that had to compile is too large to keep: it holds the compiler's state.
        if kernels and not self.new_kernels:
            held.cache = contexts.cache
            spare_after(self._loaded, (key, pool.device), held)

    def _prepare(self, stream: int) -> None:
        """Does what would otherwise stall the first call at each of the expected shapes."""
        spec, loaded, device = self._spec, self._loaded, self._pool.device
        expected = [spec.shapes_at(sizes) for sizes in (*spec.pinned, *spec.warm)]
        self._fixed = {shapes: Context(loaded, shapes) for shapes in expected}
        self._general = Context(loaded) if spec.uses_range else None
        # The largest first, so that the graphs' memory need not grow.
        for shapes in sorted(expected or [spec.opt_shapes], key=_volume, reverse=True):
            if self.records:
                self._record(shapes, stream)
            if shapes in self._fixed and shapes not in self._replays:
                types = zip(shapes, loaded.input_dtypes, strict=True)
                zeros = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in types]
                self._fixed[shapes].run(zeros, device, stream)
        if spec.is_dynamic and spec.uses_range and self._general is None:
            self._general = Context(loaded)

    def kernels(self) -> bytes:
        """What TensorRT-RTX has compiled for this engine so far."""
        with self._pool.lock:
            return self._loaded.contexts.kernels()

    @contextlib.contextmanager
    def profiled(self, profiler: Any) -> Iterator[Any]:
        """Yields TensorRT's engine. Calls meanwhile report each layer's time, and are slower."""
        with self._turn():
            opt = self._spec.opt_shapes
            context = Context(self._loaded, opt if opt in self._loaded.profiles else None)
            context.raw.profiler = profiler
        before = self._general, self._replays, self._fixed, self.records
        self._general, self._replays, self._fixed, self.records = context, {}, {}, False
        try:
            yield self._loaded.engine
        finally:
            self._pool.wait()
            self._general, self._replays, self._fixed, self.records = before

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
                return self._lent(shapes, stream).run(inputs, pool.device, stream)
            pool.begin(stream)
            try:
                if self._spec.is_dynamic:
                    if not any(shapes in x for x in (self._replays, self._fixed, self._checked)):
                        return self._first_call(shapes, inputs, stream)
                    self._count(shapes, stream)
                if replay := self._replays.get(shapes):
                    return replay(inputs, stream)
                return self._context(shapes).run(inputs, pool.device, stream)
            finally:
                pool.end(stream)

    def _first_call(
        self, shapes: Shapes, inputs: Sequence[torch.Tensor], stream: int
    ) -> list[torch.Tensor]:
        context = self._context(shapes)
        try:
            outputs = checked_run(context, inputs, self._pool.device, stream)
        except PorosError:
            context.shapes = None  # So that no capture is lent it.
            raise
        if len(self._checked) >= _MAX_CHECKED:
            self._checked.clear()
        self._checked.add(shapes)
        self._count(shapes, stream)
        return outputs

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

    def _lent(self, shapes: Shapes, stream: int) -> Context:
        """A context for a larger capture, in which one can be neither made nor changed."""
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
        if not self._fixed[shapes].is_capturable(stream):
            raise PorosError(
                "TensorRT cannot run this engine inside a CUDA graph; call it outside the capture"
            )
        return self._fixed[shapes]

    def _count(self, shapes: Shapes, stream: int) -> None:
        """Records a shape that keeps coming."""
        calls = self._calls
        if len(calls) > _MAX_COUNTED:
            calls.clear()
        calls[shapes] += 1
        if self.records and shapes not in self._replays and not calls[shapes] % CALLS_BEFORE_REPLAY:
            with contextlib.suppress(torch.OutOfMemoryError):
                self._record(shapes, stream)

    def _record(self, shapes: Shapes, stream: int) -> None:
        context = self._context(shapes)
        replay = Replay(context, self._loaded.input_dtypes, self._spec.layers)
        if not replay.pays or not context.is_capturable(stream):
            return
        rarest, has_room = None, self._pool.has_room(replay.own_bytes, replay.bytes)
        is_allowed = has_room or shapes == self._spec.opt_shapes
        if not is_allowed and (rarest := self._to_evict(shapes, replay)) is None:
            return
        try:
            self._pool.record(replay, stream)
        except (CudaError, BuildError) as error:
            log.debug("An engine's CUDA graph cannot be recorded: %s", error)
            self._failures += 1
            self.records = self._failures < MAX_FAILED_RECORDINGS
            return
        self._replays[shapes] = replay
        if context is self._general:
            self._general = None
        if rarest is not None:
            evicted = self._replays.pop(rarest).context
            self._general = self._general or evicted

    def _to_evict(self, shapes: Shapes, replay: Replay) -> Shapes | None:
        """The shapes of a graph that has been needed far less, if the new one fits in its place."""
        calls, others = self._calls, self._replays.keys() - self._fixed.keys()
        rarest = min(others, key=calls.__getitem__, default=None)
        if rarest is None or calls[shapes] <= 2 * calls[rarest]:
            return None
        fits = replay.bytes <= len(self._pool.memory) or self._pool.has_room(0, replay.bytes)
        return rarest if fits else None


def _volume(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))
