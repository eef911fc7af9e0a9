"""One set of inputs, what the source model makes of them, and how an executable compares."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from poros_py.capture.state import preserved
from poros_py.errors import PorosError, first_line
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.metadata import state_of
from poros_py.graph.objects import opened
from poros_py.graph.symbols import Sizes, corner
from poros_py.graph.torch_private import pytree, true_float32, without_cudnn, without_traced_tf32
from poros_py.graph.types import (
    TensorType,
    all_nodes,
    draws_random_numbers,
    is_random,
    tensor_types,
    type_of,
)
from poros_py.graph.updates import Outcome
from poros_py.graph.variant import Variant
from poros_py.runtime.executable import Executable
from poros_py.verification.detections import Detections
from poros_py.verification.samples import (
    describe,
    other_inputs,
    sample_inputs,
    seeded_sizes,
    sizes_to_try,
)

_WRITE = torch.ops.aten.copy_.default
_FLAG = TensorType(torch.bool, ())
_CHEAP = 8
"""Beside a seeded shape, min is called again only if max is this many times as large."""
_MAX_ELEMENTS_WITHOUT_CUDNN = 2**23
"""Of one sample. PyTorch's own convolution copies it once for each tap."""


class SourceFails(PorosError):
    """The oracle cannot run on the samples."""


class Trials:
    """A variant's trials. The source runs for each when it is first needed, or in `prepare`."""

    def __init__(self, request: CompileInputs, variant: Variant) -> None:
        self._request, self.variant = request, variant
        self._made: list[Trial] = []
        self._pending = trials_for(request, variant)
        self._error: PorosError | None = None

    def at(self, sizes: Iterable[Sizes]) -> Iterator["Trial"]:
        """Further trials, with the examples' values. None of them is kept."""
        return (Trial(self._request, self.variant, each, is_extra=True) for each in sizes)

    def prepare(self) -> bool:
        """Makes one more trial, if there is one. An error waits until the trials are needed."""
        try:
            if self._error is None and (trial := next(self._pending, None)):
                self._made.append(trial)
                return True
        except PorosError as error:
            self._error = error
        return False

    def __iter__(self) -> Iterator["Trial"]:
        while self.prepare():
            pass
        if self._error is not None:
            raise self._error
        return iter(self._made)


def trials_for(request: CompileInputs, variant: Variant) -> Iterator["Trial"]:
    """The min, opt and max shapes; then, with other values, the first again and a seeded one."""
    trials = []
    for each in sizes_to_try(variant):
        trials.append(Trial(request, variant, each))
        yield trials[-1]
    if not trials or trials[0].is_random:
        return
    first, sizes = trials[0], seeded_sizes(variant)
    is_cheap = math.prod(first.sizes.values()) * _CHEAP <= math.prod(trials[-1].sizes.values())
    # A trial of a model with state has had other values already.
    if not first.is_stateful and (sizes is None or is_cheap):
        yield from _extra(request, variant, first.sizes, first, [True])
    if sizes is not None:
        yield from _extra(request, variant, sizes, first, [True, False])


def _extra(
    request: CompileInputs, variant: Variant, sizes: Sizes, like: "Trial", varied: list[bool]
) -> list["Trial"]:
    """The first trial that the source takes well, if any. Nobody vouched for these inputs."""
    for is_varied in varied:
        with contextlib.suppress(PorosError):
            trial = Trial(request, variant, sizes, is_extra=True, is_varied=is_varied)
            if _is_finite(trial.expected) or not (is_varied or _is_finite(like.expected)):
                return [trial]
    return []


class Trial:
    """One set of inputs, and the source's results for them. A model with state gets several."""

    def __init__(
        self,
        request: CompileInputs,
        variant: Variant,
        sizes: Sizes,
        *,
        is_extra: bool = False,
        is_varied: bool = False,
    ) -> None:
        source, signature, device = request.source, request.signature, request.device
        self.sizes = sizes
        self.is_extra = is_extra
        """Whether it is beyond the min, opt and max shapes. The report leaves such trials out."""
        self.is_random = draws_random_numbers(variant.graph)
        states = [node for node in variant.graph.nodes if state_of(node) is not None]
        self.is_stateful = bool(states)
        self._has_outcome = variant.outputs.tree.type is Outcome
        self._request, self._variant = request, variant
        self._draws = any(map(is_random, all_nodes(variant.graph)))
        self._writes = bool(variant.graph.find_nodes(op="call_function", target=_WRITE))
        self.inputs = self._samples(variant, sizes, is_varied)
        # Each flag may stand for a branch that only a later call takes.
        later = 2 + sum(type_of(node) == _FLAG for node in states) if states else 0
        self._later = [self._samples(variant, sizes, True) if states else self.inputs, self.inputs]
        self._later = list(itertools.islice(itertools.cycle(self._later), later))

        def call(tensors: list[torch.Tensor]) -> Any:
            args, kwargs = request.arguments(tensors)
            may_hold_tf32 = source.framework == "TorchScript" and device.type == "cuda"
            with without_traced_tf32() if may_hold_tf32 else contextlib.nullcontext():
                return self._seen(source.reference(*args, **kwargs), args, kwargs)

        def expect() -> Any:
            with (
                preserved(source.traceable, variant.written),
                _quick_kernels(variant, sizes),
                true_float32(),
            ):
                if is_varied and variant.sets_variables and signature.ranges and not states:
                    # What the largest call leaves in a cache must not change a smaller one.
                    with torch.no_grad(), self._leaving_the_seed():
                        largest = self._samples(variant, corner(signature.ranges, "max"), False)
                        call([tensor.clone() for tensor in largest])
                self._detections = Detections(source.framework)
                return self._detections.expected(lambda: self._observe(call))

        try:
            try:
                self.expected = expect()
            except Exception:
                if not self._later:
                    raise
                self._later = [self.inputs] * later
                self.expected = expect()
        except PorosError:
            raise
        except Exception as error:
            raise SourceFails(
                f"{source.name} itself fails on sample inputs ({describe(self.inputs)}): "
                f"{type(error).__name__}: {first_line(error)}; give valid values as "
                "poros.Input(example=...), narrow the range, or pass verify=False"
            ) from error

    def _samples(self, variant: Variant, sizes: Sizes, is_varied: bool) -> list[torch.Tensor]:
        signature, given = self._request.signature, self._request.given
        if is_varied:
            samples = other_inputs(signature, given, variant, sizes)
        else:
            samples = sample_inputs(signature, given, sizes)
        return list(map(torch.Tensor.to, samples, self._request.input_devices))

    def actual(self, executable: Executable, states: Iterable[torch.Tensor]) -> Any:
        """The compiled model's results, for a call that the signature takes apart as any other."""
        request = self._request

        def call(tensors: list[torch.Tensor]) -> Any:
            args, kwargs = request.arguments(tensors)
            result = executable(request.signature.flatten(args, kwargs), self.sizes, request.device)
            return self._seen(request.signature.returned(result, args, kwargs), args, kwargs)

        with preserved(torch.nn.Module(), states):
            return self._detections.actual(lambda: self._observe(call))

    def _seen(self, result: Any, *arguments: Any) -> Any:
        """The result as a pytree, with the arguments if the model may assign to them."""
        if not self._has_outcome:
            return result
        return opened({"arguments afterwards": arguments, "result": result})

    def emulated(self, executable: Executable, states: Iterable[torch.Tensor]) -> Any:
        """The results of an executable that has no engines, with the kernels of the source's."""
        with _quick_kernels(self._variant, self.sizes), true_float32():
            return self.actual(executable, states)

    def _observe(self, call: Callable[[list[torch.Tensor]], Any]) -> Any:
        """The result and, where the model writes, the inputs after it and later results."""
        tensors = [tensor.clone() for tensor in self.inputs]
        with torch.no_grad(), self._leaving_the_seed():
            result = _snapshot(call(tensors))
            if not self._writes:
                return result
            observed = {"result": result, "inputs afterwards": _snapshot(tensors)}
            for count, inputs in enumerate(self._later, 2):
                observed[f"call {count}"] = _snapshot(call([each.clone() for each in inputs]))
        return observed

    @contextlib.contextmanager
    def _leaving_the_seed(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus, enabled=self._draws):
            yield


def _quick_kernels(variant: Variant, sizes: Sizes) -> contextlib.AbstractContextManager[None]:
    """A scope without cuDNN, unless a tensor is large.

    cuDNN takes seconds to compile its kernels, which one call does not repay.
    """
    types = {each for node in all_nodes(variant.graph) for each in tensor_types(node)}
    is_small = all(
        each.symbols <= sizes.keys()
        and math.prod(each.shape_at(sizes)[1:]) <= _MAX_ELEMENTS_WITHOUT_CUDNN
        for each in types
    )
    return without_cudnn() if is_small else contextlib.nullcontext()


def _snapshot(result: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.clone, result)


def _is_finite(result: Any) -> bool:
    tensors = (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))
    return all(each.isfinite().all() for each in tensors if each.dtype.itemsize > 1)
