"""Traces one op's decomposition into simpler ops."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from poros_py.errors import Unsupported, first_line
from poros_py.graph.guards import Guard, GuardRecorder, all_hold, probe_points
from poros_py.graph.importing import Importer
from poros_py.graph.in_place import remove_unobserved_writes
from poros_py.graph.origin import origin_of
from poros_py.graph.symbols import Ranges, Sizes, Symbolic, evaluate
from poros_py.graph.torch_private import (
    OpOverload,
    composite_kernel,
    declare_symbol,
    enable_python_dispatcher,
    fake_mode,
    pytree,
    table_decomposition,
)
from poros_py.graph.types import TensorType, constant_of, type_of
from poros_py.network.registry import decomposition_for

Definition = Callable[..., Any]


def definitions_of(op: Any) -> Iterator[Definition]:
    """The ways to say the op in other ops, the most trusted first."""
    if isinstance(op, OpOverload):
        found = (decomposition_for(op), composite_kernel(op), table_decomposition(op))
        yield from filter(None, found)


class Decomposer:
    """Inlines decompositions, tracing each once for the same types and arguments."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self._hints = {s: min(max(opt, 2), high) for s, (_, opt, high) in ranges.items()}
        self._mode = fake_mode()
        for symbol, (low, _, high) in ranges.items():
            declare_symbol(self._mode.shape_env, symbol, low, self._hints[symbol], high)
        self._recorder = GuardRecorder(self._mode.shape_env)
        self._traces: dict[Any, GraphModule | Unsupported] = {}

    def inline(self, node: Node, definition: Definition) -> Any:
        """Adds the decomposition's nodes before the node, and returns its results."""
        leaves, tree = pytree.tree_flatten((node.args, node.kwargs))
        operands = [leaf for leaf in leaves if isinstance(leaf, Node | Symbolic)]
        described = [type_of(leaf) if isinstance(leaf, Node) else leaf for leaf in leaves]
        key = (definition, str(tree), repr(described))
        if key not in self._traces:
            self._traces[key] = self._checked_trace(node, definition, described, tree)
        if isinstance(traced := self._traces[key], Unsupported):
            raise traced
        importer = Importer({symbol: symbol for symbol in self._ranges}, lambda _: origin_of(node))
        with node.graph.inserting_before(node):
            return importer.copy(traced, operands, node.graph)

    def _checked_trace(
        self, node: Node, definition: Definition, described: list[Any], tree: Any
    ) -> GraphModule | Unsupported:
        def call(function: Definition, *operands: Any) -> Any:
            remaining = iter(operands)
            leaves = [next(remaining) if _varies(each) else each for each in described]
            args, kwargs = pytree.tree_unflatten(leaves, tree)
            if (results := function(*args, **kwargs)) is NotImplemented:
                raise Unsupported("its decomposition does not take these arguments")
            # A traced module cannot name the tuple classes that PyTorch's decompositions return.
            return tuple(results) if isinstance(results, tuple) else results

        try:
            traced = self._trace(functools.partial(call, definition), filter(_varies, described))
        except Exception as error:
            cause = f"its decomposition fails: {type(error).__name__}: {first_line(error)[:200]}"
            return error if isinstance(error, Unsupported) else Unsupported(cause)
        finally:
            guards = self._recorder.take({}, self._ranges)
        assert callable(node.target)
        for guard, sizes in _witnesses(guards, self._ranges):
            shapes = (each.shape_at(sizes) for each in described if isinstance(each, TensorType))
            if any(size < 0 for shape in shapes for size in shape):
                continue  # No call has these sizes, as when a mask would pick more than there is.
            runner = _ShapeChecker(traced, sizes)
            if not _agree(functools.partial(call, node.target), runner.run, _samples(node, sizes)):
                return Unsupported(f"its decomposition holds only where {guard.text}")
        return traced

    def _trace(self, function: Definition, described: Any) -> GraphModule:
        with self._mode, enable_python_dispatcher(), torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            operands = [self._fake(each) for each in described]
            # Before dispatch, the ops that it calls stay whole, and may have converters.
            traced = make_fx(lambda *args: function(*args), pre_dispatch=True)(*operands)
            if not remove_unobserved_writes(traced.graph):
                traced = make_fx(torch.func.functionalize(lambda *args: function(*args)))(*operands)
        traced.graph.eliminate_dead_code()
        return traced

    def _fake(self, described: TensorType | Symbolic) -> Any:
        if isinstance(described, Symbolic):
            return self._symbolic(described.expr)
        return torch.empty(list(map(self._symbolic, described.shape)), dtype=described.dtype)

    def _symbolic(self, expr: Any) -> Any:
        if not isinstance(expr, sympy.Basic):
            return expr
        env: Any = self._mode.shape_env
        hint = evaluate(expr, self._hints)
        if isinstance(hint, bool):
            raise Unsupported(f"an argument is the condition {expr}")
        create = env.create_symintnode if expr.is_integer else env.create_symfloatnode
        return create(expr, hint=hint)


def _varies(described: Any) -> bool:
    return isinstance(described, TensorType | Symbolic)


def _witnesses(guards: Sequence[Guard], ranges: Ranges) -> list[tuple[Guard, Sizes]]:
    """For each guard, the smallest and the largest sizes in range that break it."""
    if not guards:
        return []
    points = [sizes for sizes in probe_points(ranges) if not all_hold(guards, sizes)]
    points.sort(key=lambda sizes: math.prod(sizes.values()))
    chosen = {}
    for guard in guards:
        breaking = [index for index, sizes in enumerate(points) if not guard.holds(sizes)]
        chosen.update(dict.fromkeys(breaking[:1] + breaking[-1:], guard))
    return [(guard, points[index]) for index, guard in sorted(chosen.items())]


def _samples(node: Node, sizes: Sizes) -> list[Any]:
    generator = torch.Generator().manual_seed(0)

    def sample(operand: Node | Symbolic) -> Any:
        if isinstance(operand, Symbolic):
            return evaluate(operand.expr, sizes)
        if (value := constant_of(operand)) is not None:
            return value
        dtype, shape = type_of(operand).dtype, type_of(operand).shape_at(sizes)
        drawn = dtype if dtype.is_complex else torch.float32
        uniform = torch.rand(shape, generator=generator, dtype=drawn)
        # Whole numbers may be indices, of which 0 alone is sure to be valid.
        return (uniform < 0.5 if dtype == torch.bool else uniform).to(dtype)

    leaves = pytree.tree_leaves((node.args, node.kwargs))
    return [sample(leaf) for leaf in leaves if isinstance(leaf, Node | Symbolic)]


class _ShapeChecker(Interpreter):
    """Runs a trace, and fails where a tensor has not the shape that was traced for these sizes.

    Converters build from those shapes, so right values alone do not show that a trace holds.
    """

    def __init__(self, traced: GraphModule, sizes: Sizes) -> None:
        super().__init__(traced)
        self._sizes = sizes

    def run_node(self, n: Node) -> Any:
        value, example = super().run_node(n), n.meta.get("val")
        if isinstance(value, torch.Tensor) and isinstance(example, torch.Tensor):
            exprs = list(map(sympy.sympify, example.shape))
            if all(each.free_symbols <= self._sizes.keys() for each in exprs):
                traced = [evaluate(each, self._sizes) for each in exprs]
                # `squeeze()` drops an axis that happens to be 1, which an engine just keeps.
                if [size for size in traced if size != 1] != list(value.squeeze().shape):
                    raise ValueError(f"{n.target} gives {list(value.shape)}, not {traced}")
        return value


def _agree(original: Definition, traced: Definition, operands: list[Any]) -> bool:
    """Whether the trace gives the op's own results on these operands.

    Most guards only chose a shortcut, which running both where one is broken shows.
    """
    try:
        expected = original(*operands)
    except (RuntimeError, IndexError, ValueError):
        return True  # The op itself refuses these sizes, so the model's own guards keep them out.
    try:
        actual = pytree.tree_leaves(traced(*operands))
        for ours, theirs in zip(actual, pytree.tree_leaves(expected), strict=True):
            dtype = getattr(theirs, "dtype", torch.int64)  # A result may be a number, or None.
            is_rounded = dtype.is_floating_point or dtype.is_complex
            rtol = max(1e-3, 8 * torch.finfo(dtype).eps) if is_rounded else 0
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=rtol, equal_nan=True)
    except (AssertionError, RuntimeError, IndexError, ValueError):
        return False
    return True
