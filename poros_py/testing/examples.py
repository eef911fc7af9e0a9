"""Finds example calls of an op: in PyTorch's OpInfo samples, or else from its schema."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Interpreter
from torch.fx.experimental.proxy_tensor import make_fx

from poros_py.graph.torch_private import OpOverload, pytree, schema_of
from poros_py.testing.calls import Call, is_axis
from poros_py.testing.opinfo.cases import Case, all_entries, cases_of

MAX_SAMPLES = 40
"""Of each entry."""
MAX_ENTRIES = 12
MAX_GUESSES = 100
"""For each shape of the first tensor."""

_SHAPES = ((2, 3, 4), (3, 4), (2, 3, 4, 4), (4, 4), (4,), (2, 3, 4, 4, 4))
_ENTRY_NAMES = {"upsample": "interpolate", "convolution": "conv2d", "pad": "pad"}
"""Ops whose OpInfo entries go by another name."""
_INDICES = ("index", "indices", "ids", "idx", "target", "positions", "lengths", "offsets")


def opinfo_calls(op: OpOverload) -> tuple[str, list[Call]] | None:
    """The name of the OpInfo entry whose samples call the op, and those calls."""
    if op.namespace != "aten":
        return None
    for entry in _likely_entries(op)[:MAX_ENTRIES]:
        if calls := calls_in(cases_of(entry, torch.float32, "cpu", MAX_SAMPLES), [op]):
            return entry.full_name, calls
    return None


def calls_in(cases: Sequence[Case], ops: Sequence[OpOverload]) -> list[Call]:
    """The calls of these ops that the samples make, directly or inside other ops."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = [call for case in cases for call in _traced_calls(case, ops)[:1]]
        return [call for call in calls if call.is_telling()]


def _likely_entries(op: OpOverload) -> list[Any]:
    """The OpInfo entries with the op's name, then those with a part of it."""
    name = op.overloadpacket.__name__.strip("_")
    wanted = [name, *(other for word, other in _ENTRY_NAMES.items() if word in name)]

    def distance(entry: Any) -> float:
        names = [entry.name, entry.aten_name or "", *(alias.name for alias in entry.aliases)]
        plain = [each.removeprefix("nn.functional.").replace(".", "_").strip("_") for each in names]
        gaps = [
            abs(len(a) - len(b)) + (a != name) / 2
            for a in wanted
            for b in filter(None, plain)
            if f"_{a}" in f"_{b}" or f"_{b}" in f"_{a}"
        ]
        variant = entry.variant_test_name
        return min(gaps, default=torch.inf) - 0.25 * bool(variant and variant in name)

    ranked = sorted(all_entries().values(), key=distance)
    return [entry for entry in ranked if distance(entry) < torch.inf]


def _traced_calls(case: Case, ops: Sequence[OpOverload]) -> list[Call]:
    found: list[Call] = []

    class Recorder(Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target in ops:
                given = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
                found.append(Call.of(target, *pytree.tree_map(_plain, given, is_leaf=_is_list)))
            return super().call_function(target, args, kwargs)

    for pre_dispatch in (True, False):
        try:
            traced = make_fx(lambda *x: case(*x), pre_dispatch=pre_dispatch)
            Recorder(traced(*map(torch.clone, case.tensors))).run(*map(torch.clone, case.tensors))
        except Exception:  # Some samples are invalid, and some cannot be traced.
            continue
        if found:
            break
    return found


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value  # Not fx's immutable one.


def best_example(calls: Sequence[Call]) -> Call:
    """The call that can tell most: small, with several uneven sizes and all of its tensors."""

    def merit(call: Call) -> tuple[Any, ...]:
        tensors = call.tensors()
        shape = tensors[0].shape if tensors else ()
        volume = sum(tensor.numel() for tensor in tensors)
        sizes = [size for size in shape if size > 1]
        is_usual = volume <= 2000 and (call.arguments.get("eps") or 0) >= 0
        return is_usual, min(len(sizes), 2), min(len(tensors), 3), len(set(sizes)), -volume

    return max(calls, key=merit)


def guessed_calls(op: OpOverload) -> Iterator[Call]:
    """Calls with arguments of the types that the schema asks for. PyTorch may refuse them."""
    arguments = [x for x in schema_of(op).arguments if is_axis(x) or not x.has_default_value()]
    for shape in _SHAPES:
        generator = torch.Generator().manual_seed(0)
        choices = [
            _guesses(each, each.real_type, shape, generator, position == 0)
            for position, each in enumerate(arguments)
        ]
        # The likeliest guesses for all the arguments come before the unlikely ones for the last.
        picks = itertools.islice(itertools.product(*(range(len(x)) for x in choices)), 10_000)
        for pick in sorted(picks, key=sum)[:MAX_GUESSES]:
            chosen = zip(arguments, choices, pick, strict=True)
            yield Call(op, {each.name: values[index] for each, values, index in chosen})


def _guesses(
    argument: Any, type: Any, shape: tuple[int, ...], generator: torch.Generator, is_first: bool
) -> list[Any]:
    kind = type.kind()
    if kind in ("OptionalType", "ListType"):
        inner = _guesses(argument, type.getElementType(), shape, generator, is_first)
        if kind == "OptionalType":
            return [*inner, None]
        lengths = [argument.N] if argument.N else [2, 1, 4, 6]
        return [[each] * n for n in ([1] if is_axis(argument) else lengths) for each in inner]
    if kind == "TensorType":
        others = [shape[-1:], shape[1:2], shape[:1], shape[-1:] * 2, shape[:-1], ()]
        shapes = [shape] if is_first else [shape, *others]
        if any(word in argument.name for word in ("weight", "bias", "scale", "gamma", "beta")):
            shapes.sort(key=lambda each: len(each) != 1)
        floats = [torch.randn(each, generator=generator) for each in dict.fromkeys(shapes)]
        # 0 and 1 are valid as any index. They alternate, since all zeros would tell nothing.
        indices = [(torch.arange(x.numel()) % 3 != 1).long().reshape(x.shape) for x in floats]
        masks = [x.bool() for x in indices]
        if argument.name.endswith(("mask", "condition")):
            return [*masks, *floats]
        return [*indices, *floats] if argument.name.endswith(_INDICES) else [*floats, *indices]
    if kind in ("IntType", "SymIntType"):
        return [-1, 0] if is_axis(argument) else [2, 1, 0]
    if kind in ("FloatType", "NumberType", "SymFloatType"):
        return [1e-5] if argument.name.startswith("eps") else [0.5, 2.0]
    return _OF_OTHER_TYPES.get(kind, [None])


_OF_OTHER_TYPES: dict[str, list[Any]] = {
    "BoolType": [False, True],
    "SymBoolType": [False, True],
    "StringType": ["none", "mean", "sum"],
    "ScalarTypeType": [torch.float32],
    "DeviceObjType": [torch.device("cpu")],
    "LayoutType": [torch.strided],
    "MemoryFormatType": [torch.contiguous_format],
}


def guessed_example(op: OpOverload) -> Call | None:
    """The first guess that PyTorch runs."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return next(filter(Call.is_telling, guessed_calls(op)), None)
