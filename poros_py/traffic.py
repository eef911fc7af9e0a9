"""The shapes that a user expects, named or seen in sample calls, as profiles for each variant."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch

from poros_py.capture.captured_model import CapturedModel
from poros_py.errors import PorosError
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Sizes, corner
from poros_py.graph.torch_private import pytree
from poros_py.lowering.profiles import served
from poros_py.overrides import Profiles

MAX_PINNED = 16
"""Beside the opt shape and the ladder. Each takes about as long to compile as a static engine."""
MAX_PINNED_BY_TRAFFIC = 8
MIN_PINNED_SHARE = 0.05
MAX_WARM = 64


def named_sizes(signature: Signature, shapes: Any) -> list[Sizes]:
    """The sizes of each entry of `compile`'s `shapes`."""
    if not isinstance(shapes, Sequence) or isinstance(shapes, str):
        raise PorosError(f"shapes is {shapes!r}; give a list, such as [(8, 3, 224, 224)]")
    if len(shapes) > MAX_PINNED:
        raise PorosError(
            f"shapes has {len(shapes)} entries, and at most {MAX_PINNED} can be pinned; "
            "name the commonest, and give the rest to warm_up"
        )
    return [_sizes_of(signature, entry) for entry in shapes]


def _sizes_of(signature: Signature, entry: Any) -> Sizes:
    count = len(signature.inputs)
    entry = pytree.tree_map_only(torch.Tensor, lambda each: tuple(each.shape), entry)
    shapes = [entry] if count == 1 and not signature.numbers and _is_shape(entry) else entry
    if isinstance(shapes, Sequence) and len(shapes) == count:
        shapes = [
            (shape - signature.numbers[name], 0)
            if name in signature.numbers and isinstance(shape, int)
            else shape
            for name, shape in zip(signature.inputs, shapes, strict=True)
        ]
        if all(map(_is_shape, shapes)):
            types = zip(signature.inputs.values(), shapes, strict=True)
            try:
                return signature.sizes([torch.empty((), dtype=x.dtype).expand(n) for x, n in types])
            except PorosError as error:
                raise PorosError(f"shapes has {entry!r}, where {error}") from None
    raise PorosError(
        f"shapes has {entry!r}; each entry needs a shape for each input "
        f"({', '.join(signature.inputs)}), as in shapes=[{_example(signature)}]"
    )


def _is_shape(value: Any) -> bool:
    return isinstance(value, Sequence) and all(
        isinstance(size, Integral) and 0 <= int(size) < 2**31 for size in value
    )


def _example(signature: Signature) -> Any:
    shapes = [each.shape_at(corner(signature.ranges, "opt")) for each in signature.inputs.values()]
    return shapes[0] if len(shapes) == 1 else shapes


def with_named(captured: CapturedModel, named: Sequence[Sizes]) -> CapturedModel:
    """The model with its opt shape and the named ones pinned, and a ladder if that is asked for."""
    _refuse_unserved(captured, named, "shapes")
    if not (ranges := captured.signature.ranges):
        return captured
    pinned = [corner(ranges, "opt"), *named]
    profiles = [Profiles(served(x, pinned), captured.options.ladder) for x in captured.variants]
    return _with_profiles(captured, profiles)


def with_traffic(captured: CapturedModel, calls: Any) -> CapturedModel:
    """The model with the calls' commonest shapes pinned and the others warm.

    A loaded model has no examples to be verified on, and takes those of a call.
    """
    if not isinstance(calls, Iterable) or isinstance(calls, torch.Tensor | Mapping | str):
        raise PorosError(f"calls is a {type(calls).__name__}; give a list of calls' inputs")
    signature, counts = captured.signature, Counter[Any]()
    examples = captured.examples
    for call in calls:
        tensors = signature.flatten(*_arguments(call))
        sizes = signature.sizes(tensors)
        counts[tuple(sizes.items())] += 1
        if examples is None and all(sizes.values()):  # An empty one cannot be repeated.
            examples = tensors
    if not counts:
        raise PorosError("calls is empty; give the inputs of some typical calls")
    seen = [dict(sizes) for sizes, _ in counts.most_common()]
    _refuse_unserved(captured, seen, "calls")
    frequent = sum(count >= counts.total() * MIN_PINNED_SHARE for count in counts.values())
    common = seen[: min(frequent, MAX_PINNED_BY_TRAFFIC)]
    profiles = []
    for variant, overrides in zip(captured.variants, captured.overrides, strict=True):
        old = overrides.profiles
        pinned = served(variant, [*old.pinned, *common])[: MAX_PINNED + 1]
        warm = [each for each in served(variant, [*seen, *old.warm]) if each not in pinned]
        profiles.append(Profiles(pinned, old.ladder, tuple(warm[:MAX_WARM])))
    captured = dataclasses.replace(captured, examples=examples)
    return _with_profiles(captured, profiles) if signature.ranges else captured


def _arguments(call: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if isinstance(call, Mapping):
        return (), call
    return call if isinstance(call, tuple | list) else [call], {}


def _refuse_unserved(captured: CapturedModel, given: Iterable[Sizes], argument: str) -> None:
    for sizes in given:
        if not any(served(variant, [sizes]) for variant in captured.variants):
            values = ", ".join(f"{symbol} is {size}" for symbol, size in sizes.items())
            raise PorosError(
                f"{argument} has an entry where {values}, but the model needs "
                f"{', '.join(captured.conditions)}; leave it out"
            )


def _with_profiles(captured: CapturedModel, profiles: Sequence[Profiles]) -> CapturedModel:
    pairs = zip(captured.overrides, profiles, strict=True)
    overrides = [dataclasses.replace(old, profiles=new) for old, new in pairs]
    return dataclasses.replace(captured, overrides=overrides)
