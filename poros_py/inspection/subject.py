"""One model under inspection: captured and run, with no engine built until its layers are read."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from poros_py.capture.captured_model import CapturedModel
from poros_py.capture.capturing import capture_model
from poros_py.capture.state import preserved
from poros_py.compiler import TRACING, Compilation
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.guards import all_hold
from poros_py.graph.inputs import Input
from poros_py.graph.signature import Slot
from poros_py.graph.symbols import corner
from poros_py.graph.torch_private import pytree, true_float32
from poros_py.graph.variant import Variant
from poros_py.inspection.divergence.models import Side
from poros_py.inspection.divergence.sites import source_attributes
from poros_py.inspection.divergence.trace import Trace
from poros_py.inspection.reading import read_levels
from poros_py.inspection.records import Op
from poros_py.lowering import lowered_graph
from poros_py.network.registry import load_entry_points
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.progress import say
from poros_py.reopening import is_saved_model, reopened
from poros_py.verification.comparison import errors, mismatches
from poros_py.verification.samples import describe
from poros_py.verification.trial import Trial
from poros_py.verification.verifier import TOLERANCES, coarsest_precision

DEFAULT_PRECISION = "tf32"
_OBSERVED = ("inputs afterwards", "operands of NMS")


class Built(NamedTuple):
    levels: dict[str, list[Op]]
    source_ops: dict[int, int]
    """The position of each captured node's source op, by its key."""
    engines: int
    agreement: str


@dataclass(frozen=True)
class Subject:
    """A captured model, and its source's results at the opt shapes."""

    request: CompileInputs
    captured: CapturedModel
    index: int
    """That of the variant for the opt shapes."""
    trial: Trial
    compilation: Compilation | None = None
    """A file's, which comes built."""

    @staticmethod
    def of(
        model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, precision: str, executor: str
    ) -> "Subject":
        if precision == "auto":
            raise PorosError(
                'verification chooses what "auto" stands for; name a precision, or give a file '
                "that was compiled with it"
            )
        compilation = None
        if is_saved_model(model):
            args = (inputs,) if isinstance(inputs, torch.Tensor | Input) else inputs
            asked = None if precision == DEFAULT_PRECISION else precision
            compilation = reopened(
                model, (args, kwargs), executor, precision=asked, keep_simulations=True
            )
            request, captured = compilation.given, compilation.captured
            assert request is not None
        else:
            load_entry_points()
            request = CompileInputs.of(model, inputs, kwargs)
            options = Options.of(
                request.nearest_gpu, precision=precision, executor=executor, keep_simulations=True
            )
            say(f"Capturing {request.source.name}")
            with TRACING:
                captured = capture_model(request, options)
        sizes = corner(request.signature.ranges, "opt")
        served = (i for i, each in enumerate(captured.variants) if all_hold(each.guards, sizes))
        index = next(served, 0)
        say(f"Running {request.source.name}")
        with TRACING:
            trial = Trial(request, captured.variants[index], sizes)
        # The layers are built later, by when the caller may have written to its examples.
        trial.inputs = [each.clone() for each in trial.inputs]
        return Subject(request, captured, index, trial, compilation)

    @property
    def variant(self) -> Variant:
        return self.captured.variants[self.index]

    @property
    def nodes(self) -> list[Node]:
        return self.captured.nodes[self.index]

    @property
    def inputs(self) -> str:
        return describe(self.trial.inputs)

    @property
    def has_fused_attention(self) -> bool:
        return any(
            x.target is torch.ops.aten.scaled_dot_product_attention.default for x in self.nodes
        )

    def results(self) -> list[Any]:
        """The leaves of the source's result, without what else the trial observes."""
        seen = self.trial.expected
        while isinstance(seen, dict) and not seen.keys().isdisjoint(_OBSERVED):
            seen = seen["result"]
        return list(pytree.tree_leaves(seen))

    def second_results(self) -> list[Any]:
        """The results of a second call on the same inputs, which a model's state may change."""
        source = self.request.source
        with torch.no_grad(), preserved(source.traceable, self.variant.written), true_float32():
            for _ in range(2):
                args, kwargs = self.request.arguments([x.clone() for x in self.trial.inputs])
                results = pytree.tree_leaves(source.reference(*args, **kwargs))
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in results]

    def side(self, graph: Graph | None = None, splits_attention: bool = False) -> Side:
        """The trace of `graph`, or of the captured graph."""
        inputs, sizes = self.trial.inputs, self.trial.sizes
        trace = Trace(graph or self.variant.graph, inputs, sizes, splits_attention)
        computed = [type(leaf) is Slot for leaf in self.variant.outputs.leaves]
        return Side(trace, source_attributes(self.request.source), computed)

    def lowered(self) -> Graph:
        overrides = self.captured.overrides[self.index]
        with TRACING:
            return lowered_graph(self.variant, self.captured.options, overrides)[0]

    def in_precision(self, precision: str) -> "Subject":
        options = dataclasses.replace(self.captured.options, precision=precision)
        overrides = [Overrides() for _ in self.captured.variants]
        captured = dataclasses.replace(self.captured, options=options, overrides=overrides)
        return dataclasses.replace(self, captured=captured, compilation=None)

    @functools.cached_property
    def built(self) -> Built:
        compilation = self.compilation or Compilation(self.captured, self.request)
        executable = compilation.executables[self.index]
        attributes = source_attributes(self.request.source)
        levels, by_key = read_levels(
            self.variant.graph, executable, self.request.signature, attributes
        )
        return Built(levels, by_key, len(executable.engines), self._agreement(compilation))

    def _agreement(self, compilation: Compilation) -> str:
        trial = self.trial
        where = "On the GPU" if compilation.options.executor == "gpu" else "Simulated"
        if trial.is_random:
            return "It draws random numbers, so its results vary from call to call"
        try:
            actual = trial.actual(compilation.executables[self.index], compilation.states.values())
        except (PorosError, RuntimeError, IndexError) as error:
            return f"{where}, it fails: {error}"
        tolerance = TOLERANCES[coarsest_precision(compilation.captured, self.index)]
        if mismatch := next(mismatches(actual, trial.expected, tolerance), None):
            return f"{where}, it differs from its source: {mismatch}"
        largest = errors(actual, trial.expected)[0]
        return f"{where}, it matches its source, with a largest error of {largest:.1e}"
