"""`torch.compile(model, backend="poros")`."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from poros_py.api import compile
from poros_py.backend.strides import Strides
from poros_py.backend.weights import WeightWatch
from poros_py.errors import PorosError
from poros_py.graph.inputs import Input
from poros_py.graph.origin import coming_from, recorded_location
from poros_py.graph.torch_private import is_module_state, pytree, storage_id
from poros_py.options import Options, executor_device

OPTIONS = (
    "precision",
    "tolerance",
    "accumulate_fp32",
    "ladder",
    "fallback",
    "torch_ops",
    "executor",
    "verify",
    "tune",
    "cuda_graphs",
    "cache",
    "checks",
)
MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"tune": True, "cuda_graphs": False},
}
MAX_COMPILED = 8
"""For one graph. The one used longest ago makes room."""
MAX_CHANGES = 2
"""How often a graph is compiled again for changed weights, before they become inputs."""

log = logging.getLogger("poros_py")


def backend(
    graph: GraphModule,
    _: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
    **more: Any,
) -> Callable[..., Any]:
    """Compiles a graph of Dynamo's. `options` are `poros.compile`'s, and `freeze`.

    With `freeze=None` weights are compiled in, and each call checks their contents. `True` checks
    only their versions, and `False` makes them inputs.
    """
    settings = {**_settings_of(mode), **(options or {}), **more}
    freeze = settings.pop("freeze", None)
    if unknown := settings.keys() - OPTIONS:
        raise PorosError(
            f"the backend has no option {min(unknown)!r}; it has freeze, {', '.join(OPTIONS)}"
        )
    if not isinstance(freeze, bool | None):
        raise PorosError(f"freeze is {freeze!r}; give True, False or None")
    _check_values(settings)
    if _returns_aliases(graph):
        _give_up("its results share memory, which later code may write to", settings)
        return graph.forward
    return _Graph(graph, settings, freeze)


def _settings_of(mode: str | None) -> dict[str, bool]:
    if (mode or "default") not in MODES:
        raise PorosError(f"the backend has no mode {mode!r}; it has {', '.join(MODES)}")
    settings = dict(MODES[mode or "default"])
    if settings.get("tune") and executor_device("auto", torch.device("cpu")).type != "cuda":
        del settings["tune"]  # There is nothing to time.
    return settings


def _check_values(settings: Mapping[str, Any]) -> None:
    """A bad value must be an error, and not every graph's reason to run in PyTorch."""
    given = {name: value for name, value in settings.items() if name != "verify"}
    Options.of(**given).check_verification(settings.get("verify", True))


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

    def __init__(
        self, graph: GraphModule, settings: Mapping[str, Any], freeze: bool | None
    ) -> None:
        self._graph = graph
        self._settings = settings
        inputs = graph.graph.find_nodes(op="placeholder")
        self._examples = list(map(_example, inputs))
        weights = {index for index, node in enumerate(inputs) if is_module_state(node)}
        self._frozen = weights if freeze is None or freeze else set()
        self._by_content = freeze is None
        self._changes = 0
        results = map_arg(graph.graph.output_node().args[0], _example)
        self._strides = Strides(self._examples, pytree.tree_leaves(results))
        self._compiled: list[_Compiled] = []
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        with self._lock:
            found = next((each for each in self._compiled if each.serves(args)), None)
            if found and not (found.watch.same_versions() and found.watch.same_contents()):
                self._forget(found)
                found = None
            found = found or self._compile(args)
            others = [each for each in self._compiled if each is not found]
            self._compiled = [found, *others[: MAX_COMPILED - 1]]
        needing = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
        if found.model is None:
            return self._graph(*args)
        results = found.model(*(args[index] for index in found.passed))
        leaves, tree = pytree.tree_flatten(results)
        results = pytree.tree_unflatten(self._strides.apply(leaves, args), tree)
        if not needing or not torch.is_grad_enabled():
            return results
        tied: Any = _NoBackward.apply
        return pytree.tree_map_only(torch.Tensor, lambda y: tied(y, needing[0]), results)

    def _forget(self, stale: "_Compiled") -> None:
        """Drops what was compiled for weights that have changed."""
        self._compiled = [each for each in self._compiled if not each.has_weights_of(stale)]
        self._changes += 1
        if self._changes > MAX_CHANGES:
            self._frozen = set()

    def _compile(self, args: Sequence[Any]) -> "_Compiled":
        frozen = {i for i in self._frozen if not args[i].is_inference()}
        watch = WeightWatch((args[index] for index in frozen), self._by_content)
        make = functools.partial(_Compiled, self._graph, self._examples, args, frozen, watch)
        dynamic = make(is_dynamic=True)
        attempts = [dynamic]
        if dynamic.ranges:  # Dynamo's guards may hold for only some of the sizes in a range.
            attempts.append(make(is_dynamic=False))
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
        dynamic.watch = WeightWatch((), by_content=False)  # PyTorch reads the weights themselves.
        return dynamic


class _Compiled(torch.nn.Module):
    """The graph as a model of its varying tensors alone: weights and plain numbers are fixed."""

    def __init__(
        self,
        graph: GraphModule,
        examples: Sequence[Any],
        args: Sequence[Any],
        frozen: set[int],
        watch: WeightWatch,
        is_dynamic: bool,
    ) -> None:
        super().__init__()
        self.model: Callable[..., Any] | None = None
        self.writes_to_weights = False
        self.watch = watch
        self._call = functools.partial(_run_with_lines, graph)
        tensors = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        self.passed = [index for index in tensors if index not in frozen]
        self._weights = {index: args[index] for index in frozen}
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

    def has_weights_of(self, other: "_Compiled") -> bool:
        return all(self._weights.get(index) is x for index, x in other._weights.items())

    def serves(self, args: Sequence[Any]) -> bool:
        for index, shape in self._shapes.items():
            for axis, (size, first) in enumerate(zip(args[index].shape, shape, strict=True)):
                _, low, high = self.ranges.get((index, axis), ("", first, first))
                if not low <= size <= high:
                    return False
        same_weights = all(args[index] is weight for index, weight in self._weights.items())
        same_numbers = all(args[index] == number for index, number in self._numbers.items())
        return same_weights and same_numbers


def _run_with_lines(graph: GraphModule, *args: Any) -> Any:
    return _Marking(graph).run(*args)


class _Marking(Interpreter):
    """Runs a graph node by node, so that errors and the report name the user's lines."""

    def run_node(self, node: Node) -> Any:
        self.extra_traceback = False
        op = getattr(node.target, "__name__", str(node.target))
        with coming_from(op, recorded_location(node), node.name):
            return super().run_node(node)


def _range_of(size: torch.SymInt, present: int) -> tuple[str, int, int]:
    """A name and a range: what `mark_dynamic` gave, or else a factor of four or more each way."""
    node: Any = size.node
    known = node.shape_env.bound_sympy(node.expr)
    power = 1 << (present - 1).bit_length()
    if known.upper < 2**31:
        return str(size), min(int(known.lower), present), int(known.upper)
    return str(size), min(int(max(known.lower, power // 8, 1)), present), 4 * power


class _NoBackward(torch.autograd.Function):
    """Ties a result to its input, with a backward that raises.

    Without it, a training loop would get no gradient and no error.
    """

    @staticmethod
    def forward(context: Any, result: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise PorosError("the poros backend is for inference; train the model without it")
