"""Inputs whose values are compiled in: what a trace takes for them, and how a call is checked."""

import math
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from poros_py.capture.constant_values import ConstantValues
from poros_py.capture.fixed_sizes import MAX_VARIANTS
from poros_py.capture.value_checker import Checker
from poros_py.errors import PorosError
from poros_py.graph.inputs import Input, tiled
from poros_py.graph.origin import Origin
from poros_py.graph.signature import Signature
from poros_py.graph.symbols import Ranges, Sizes, corner
from poros_py.graph.torch_private import for_real
from poros_py.graph.types import add_constant, has_effect, type_of
from poros_py.graph.variant import Variant

aten = torch.ops.aten


class ConstantInputs:
    """Those of a signature's inputs that are given as `Input(constant=...)`."""

    def __init__(self, signature: Signature, given: Sequence[Any] = ()) -> None:
        self._names, self._types = list(signature.inputs), list(signature.inputs.values())
        self._ranges: Ranges = signature.ranges
        self._values = {
            position: each.example.detach().cpu()
            for position, each in enumerate(given)
            if isinstance(each, Input) and each.is_constant and each.example is not None
        }
        held = {symbol for position in self._values for symbol in self._types[position].symbols}
        self.symbols = [symbol for symbol in self._ranges if symbol in held]
        """The sizes of theirs that vary. Each value of those takes a graph of its own."""
        count = math.prod(self._ranges[x].max - self._ranges[x].min + 1 for x in self.symbols)
        if self.symbols and (count > MAX_VARIANTS or len(self.symbols) > 1):
            raise PorosError(
                f"the constant inputs vary in {', '.join(map(str, self.symbols))}, and each of "
                f"their {count} shapes takes a graph; let one named axis vary, over at most "
                f"{MAX_VARIANTS} sizes"
            )

    def __bool__(self) -> bool:
        return bool(self._values)

    def points(self) -> list[Sizes]:
        """Sizes for each of their shapes, at which the other sizes are as far along their ranges.

        A model ties others to them, as it does the count of patches to the rows of an image grid.
        """
        if not self.symbols:
            return []
        least, most = (corner(self._ranges, which) for which in ("min", "max"))
        steps = most[self.symbols[0]] - least[self.symbols[0]]
        return [
            {x: least[x] + (most[x] - least[x]) * step // steps for x in self._ranges}
            for step in range(steps + 1)
        ]

    def traced(self, inputs: Sequence[Tensor], known: ConstantValues) -> list[Tensor]:
        """The inputs of a trace, with known tensors in place of the constant ones."""
        traced = list(inputs)
        for position, value in self._values.items():
            shape = list(map(int, inputs[position].shape))
            with for_real():
                real = tiled(value, shape).to(inputs[position].device, copy=True)
            traced[position] = known.traced(real)
        return traced

    def refuse_writes(self, traced: Sequence[Tensor], known: ConstantValues) -> None:
        for position, value in self._values.items():
            with for_real():
                after = known.value_of(traced[position])
                is_same = after is not None and after.cpu().equal(tiled(value, after.shape))
            if not is_same:
                raise PorosError(
                    f"the model writes to input {self._names[position]}, which is given as a "
                    "constant; have it write to a clone"
                )

    def add_checks(self, variants: Iterable[Variant]) -> None:
        """Has each graph raise for a call with other values, before it writes to anything."""
        for variant in variants:
            for position, value in self._values.items():
                _add_check(variant, position, self._names[position], value)


def _add_check(variant: Variant, position: int, name: str, value: Tensor) -> None:
    graph = variant.graph
    given = graph.find_nodes(op="placeholder")[position]
    type = type_of(given)
    if 0 in type.shape:
        return
    expected = tiled(value, type.shape_at(corner(variant.ranges, "max")))
    checker = Checker(graph, Origin("poros.Input", f"input {name}", name))
    checker.node = next(x for x in graph.nodes if x.op == "output" or has_effect(x))
    with graph.inserting_before(checker.node):
        constant = add_constant(graph, expected.clone())
    for axis, size in enumerate(type.shape):
        constant = constant if isinstance(size, int) else checker.part(constant, 0, size, axis)
    differs = checker.compare(aten.ne.Tensor, given, constant)
    fault = f"the values differ from the constant {reprlib.repr(expected.tolist())}"
    checker.require(checker.total(differs), 0, 0, fault)
    checker.flush(before=checker.node)
