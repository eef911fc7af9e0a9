"""`torch.compile(model, backend="poros")`."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from poros_py.api import compile
from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.graph.torch_private import is_module_state, pytree, storage_id, write_count

OPTIONS = (
    "precision",
    "fallback",
    "torch_ops",
    "executor",
    "verify",
    "tune",
    "cuda_graphs",
    "cache",
)
MAX_COMPILED = 8
"""For one graph. The one used longest ago makes room."""

log = logging.getLogger("poros_py")


def backend(
    graph: GraphModule, _: Sequence[Any], options: Mapping[str, Any] | None = None, **more: Any
) -> Callable[..., Any]:
    """`options` are `poros.compile`'s, and `freeze`: whether weights are compiled in."""
    settings = {**(options or {}), **more}
    freezes = settings.pop("freeze", True)
    if unknown := settings.keys() - OPTIONS:
        raise PorosError(
            f"the backend has no option {min(unknown)!r}; it has freeze, {', '.join(OPTIONS)}"
        )
    if _returns_aliases(graph):
        _give_up("its results share memory, which later code may write to", settings)
        return graph.forward
    return _Graph(graph, settings, freezes)


def _give_up(reason: str, settings: Mapping[str, Any]) -> None:
    if not settings.get("fallback", True):
        raise PorosError(f"a graph cannot be compiled: {reason}")
    log.warning("poros_py: PyTorch runs a whole graph, since %s", reason)


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _returns_aliases(graph: GraphModule) -> bool:
    def storages(nodes: Sequence[Node]) -> list[int]:
        return [
            storage_id(x)
            for x in pytree.tree_leaves(list(map(_example, nodes)))
            if isinstance(x, torch.Tensor)
        ]

    results = storages(graph.graph.output_node().all_input_nodes)
    return len(set(results) - set(storages(graph.graph.find_nodes(op="placeholder")))) < len(
        results
    )


class _Graph:
    """Compiles on the first call, and again for new weights or for sizes outside the range."""

    def __init__(self, graph: GraphModule, settings: Mapping[str, Any], freezes: bool) -> None:
        self._graph = graph
        self._settings = settings
        inputs = graph.graph.find_nodes(op="placeholder")
        self._examples = list(map(_example, inputs))
        self._frozen = {i for i, node in enumerate(inputs) if freezes and is_module_state(node)}
        self._compiled: list[_Compiled] = []
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            found = next((each for each in self._compiled if each.serves(args)), None)
            found = found or self._compile(args)
            others = [each for each in self._compiled if each is not found and each.is_current()]
            self._compiled = [found, *others[: MAX_COMPILED - 1]]
        needing = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
        if found.model is None:
            return self._graph(*args)
        results = found.model(*(args[index] for index in found.passed))
        if not needing or not torch.is_grad_enabled():
            return results
        tied: Any = _NoBackward.apply
        return pytree.tree_map_only(torch.Tensor, lambda y: tied(y, needing[0]), results)

    def _compile(self, args: Sequence[Any]) -> "_Compiled":
        frozen = {i for i in self._frozen if not args[i].is_inference()}
        dynamic = _Compiled(self._graph, self._examples, args, frozen, is_dynamic=True)
        attempts = [dynamic]
        if dynamic.ranges:  # Dynamo's guards may hold for only some of the sizes in a range.
            attempts.append(_Compiled(self._graph, self._examples, args, frozen, is_dynamic=False))
        for attempt in attempts:
            try:
                attempt.compile(args, self._settings)
            except PorosError as error:
                failure = str(error)
                continue
            if not attempt.writes_to_weights:
                return attempt
            self._frozen = set()  # As inputs, the model's own buffers get the writes.
            return self._compile(args)
        _give_up(failure, self._settings)
        return dynamic


class _Compiled(torch.nn.Module):
    """The graph as a model of its varying tensors alone: weights and plain numbers are fixed."""

    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        args: Sequence[Any],
        frozen: set[int],
        is_dynamic: bool,
    ) -> None:
        super().__init__()
        self.model: Callable[..., Any] | None = None
        self.writes_to_weights = False
        self._call = graph.forward
        tensors = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        self.passed = [index for index in tensors if index not in frozen]
        self._weights = {i: (args[i], args[i].data_ptr(), write_count(args[i])) for i in frozen}
        for index in frozen:
            self.register_buffer(f"weight{index}", args[index].detach())
        self._shapes = {index: tuple(args[index].shape) for index in self.passed}
        self.ranges: dict[tuple[int, int], tuple[str, int, int]] = {
            (index, axis): _range_of(size, self._shapes[index][axis])
            for index in (self.passed if is_dynamic else ())
            for axis, size in enumerate(examples[index].shape)
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        }
        places = {name: place for place, (name, _, _) in self.ranges.items()}
        numbers = [index for index in range(len(args)) if index not in tensors]
        names = {index: str(examples[index]) for index in numbers}
        self._sizes = {index: places[name] for index, name in names.items() if name in places}
        self._numbers = {index: args[index] for index in numbers if index not in self._sizes}

    def forward(self, *tensors: torch.Tensor) -> Any:
        args = dict(zip(self.passed, tensors, strict=True)) | self._numbers
        args |= {index: getattr(self, f"weight{index}") for index in self._weights}
        args |= {index: args[tensor].shape[axis] for index, (tensor, axis) in self._sizes.items()}
        return self._call(*(args[index] for index in range(len(args))))

    def compile(self, args: Sequence[Any], settings: Mapping[str, Any]) -> None:
        inputs = []
        for index in self.passed:
            axes = {axis: each for (tensor, axis), each in self.ranges.items() if tensor == index}
            sizes = [axes.get(axis, ("", n, n)) for axis, n in enumerate(self._shapes[index])]
            low, high = [size for _, size, _ in sizes], [size for _, _, size in sizes]
            names = {axis: name for axis, (name, _, _) in axes.items()}
            inputs.append(Input(min=low, max=high, example=args[index].detach(), names=names))
        model = compile(self, tuple(inputs), **settings)
        self.model, self.writes_to_weights = model.forward, bool(model._states)

    def is_current(self) -> bool:
        weights = self._weights.values()
        return all(
            (x.data_ptr(), write_count(x)) == (address, writes) for x, address, writes in weights
        )

    def serves(self, args: Sequence[Any]) -> bool:
        for index, shape in self._shapes.items():
            for axis, (size, first) in enumerate(zip(args[index].shape, shape, strict=True)):
                _, low, high = self.ranges.get((index, axis), ("", first, first))
                if not low <= size <= high:
                    return False
        same_weights = all(args[index] is weight for index, (weight, _, _) in self._weights.items())
        same_numbers = all(args[index] == number for index, number in self._numbers.items())
        return same_weights and same_numbers and self.is_current()


def _range_of(size: torch.SymInt, present: int) -> tuple[str, int, int]:
    """A name and a range: what `mark_dynamic` gave, or else a factor of four or more each way."""
    node: Any = size.node
    known = node.shape_env.bound_sympy(node.expr)
    power = 1 << (present - 1).bit_length()
    if known.upper < 2**31:
        return str(size), min(int(known.lower), present), int(known.upper)
    return str(size), min(int(max(known.lower, power // 8, 1)), present), 4 * power


class _NoBackward(torch.autograd.Function):
    """Without it, a training loop would get no gradient and no error."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise PorosError("the poros backend is for inference; train the model without it")
