"""The pipeline: capture, then lower, build and load, again and again until the result verifies."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import poros_py.converters  # noqa: F401
from poros_py import pinning
from poros_py.builder.failures import Outcome, Search
from poros_py.builder.plans import Builder, start_builder
from poros_py.capture.captured_model import CapturedModel
from poros_py.capture.capturing import capture_model
from poros_py.errors import BuildError, PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.graph.variant import Variant
from poros_py.lowering import lower
from poros_py.lowering.legalizer import ASKED_FOR
from poros_py.lowering.profiles import with_profiles, with_rounded_counts
from poros_py.network.registry import load_entry_points
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.program import Failure, Plan, Program
from poros_py.progress import say, timed
from poros_py.runtime.context import UnloadablePlan
from poros_py.runtime.engine import Engine
from poros_py.runtime.executable import Executable
from poros_py.runtime.execution_pool import ExecutionPool
from poros_py.saving.programs import SavedProgram
from poros_py.traffic import named_sizes, with_named
from poros_py.tuning import timer, tuned
from poros_py.verification.comparison import Tolerance
from poros_py.verification.graph_oracle import graph_as_source
from poros_py.verification.tolerances import first_overrides
from poros_py.verification.trial import SourceFails, Trials
from poros_py.verification.verifier import Verifier

TRACING = threading.RLock()
"""PyTorch's tracer patches classes and flags of the whole process, so threads take turns."""

log = logging.getLogger("poros_py")


class Compilation:
    """A captured model and an executable for each of its variants.

    `given` is the source, if it is at hand. `known` holds plans and kernels by their keys, and
    `programs` are by variant; both come from a saved file. If it `will_verify`, the source runs
    while the engines are built.
    """

    def __init__(
        self,
        captured: CapturedModel,
        given: CompileInputs | None = None,
        known: Mapping[str, Any] | None = None,
        programs: Mapping[int, SavedProgram] | None = None,
        will_verify: bool = False,
    ) -> None:
        load_entry_points()
        self.captured, self.given, self.options = captured, given, captured.options
        self.states: dict[int, torch.Tensor] = {}
        self.seconds: dict[str, float] = {}
        self._builder = Builder(self.options, known or {})
        self._pool = ExecutionPool(self.options.device)
        self._saved = dict(programs or {})
        self._trials = [Trials(given, each) for each in captured.variants] if given else []
        if will_verify:
            self._builder.meanwhile = _preparing(self._trials)
        searches = [
            pinning.built(nodes, first_overrides(captured, index), self.options)
            for index, nodes in enumerate(captured.nodes)
        ]
        self._settle("build", searches)

    @staticmethod
    def of(given: CompileInputs, options: Options, will_verify: bool = False) -> "Compilation":
        """Captures the model, while the builder's worker starts, and makes its executables."""
        load_entry_points()
        named = named_sizes(given.signature, options.shapes)
        start_builder(options)
        say(f"Capturing {given.source.name}")
        with TRACING, timed(seconds := dict[str, float](), "capture"):
            captured = capture_model(given, options)
        captured = with_named(captured, named) if options.pins else captured
        compilation = Compilation(captured, given, will_verify=will_verify)
        compilation.seconds = seconds | compilation.seconds
        return compilation

    def _settle(self, stage: str, searches: Sequence[Search]) -> None:
        """The one loop. Tries the overrides that each variant's search asks for, until all end."""
        outcomes: dict[int, Any] = dict.fromkeys(range(len(searches)))
        settled: dict[int, Executable] = {}
        while outcomes:
            asked: dict[int, Overrides] = {}
            for index in list(outcomes):
                try:
                    with TRACING, timed(self.seconds, stage):
                        asked[index] = searches[index].send(outcomes.pop(index))
                except StopIteration as end:
                    settled[index] = end.value
            outcomes = self._attempt(asked)
        self.executables = [settled[index] for index in sorted(settled)]
        overrides = [each.program.overrides for each in self.executables]
        self.captured = dataclasses.replace(self.captured, overrides=overrides)

    def _attempt(self, asked: Mapping[int, Overrides]) -> dict[int, Outcome]:
        """Lowers, builds and loads each variant under its overrides."""
        outcomes: dict[int, Outcome] = {}
        programs: dict[int, Program] = {}
        for index, overrides in asked.items():
            program, keys = self._saved.pop(index, (None, []))
            plans = list(filter(None, map(self._builder.plan, keys)))
            if program is not None and len(plans) == len(keys):
                outcomes[index] = self._load(index, program, plans)
                continue
            try:
                programs[index] = self._lowered(self.captured.variants[index], overrides)
            except Failure as failure:
                outcomes[index] = [failure]
        with timed(self.seconds, "build"):
            built = dict(zip(programs, self._builder.build(list(programs.values())), strict=True))
        for index, results in built.items():
            failures = [each for each in results if isinstance(each, Failure)]
            plans = [each for each in results if isinstance(each, Plan)]
            outcomes[index] = failures or self._load(index, programs.pop(index), plans)
        return outcomes

    def _lowered(self, variant: Variant, overrides: Overrides) -> Program:
        with self._lowering():
            program = with_profiles(lower(variant, self.options, overrides), variant)
            return with_rounded_counts(program, variant) if self.options.ladder else program

    @contextlib.contextmanager
    def _lowering(self) -> Iterator[None]:
        say("Converting ops")
        with TRACING, timed(self.seconds, "lower"), torch.autocast("cpu", enabled=False):
            yield

    def _load(self, index: int, program: Program, plans: Sequence[Plan]) -> Outcome:
        options, engines = self.options, []
        for number, (spec, plan) in enumerate(zip(program.engines, plans, strict=True)):
            network = program.networks[number] if program.networks else None
            if options.executor == "gpu":
                say(f"Loading engine {number + 1} of {len(plans)}")
            try:
                with timed(self.seconds, "load"):
                    simulated = network if options.simulates else None
                    engines.append(Engine(spec, plan, simulated, self._pool, options.cuda_graphs))
            except UnloadablePlan:
                if plan.is_new:
                    raise
                self._builder.forget(plan)
                return []
            except BuildError as error:
                return [Failure(spec.keys, str(error), network)]
            self._builder.loaded(plan, gpu.new_kernels if (gpu := engines[-1].gpu) else b"")
        program, variant = dataclasses.replace(program, networks=[]), self.captured.variants[index]
        return Executable(program, engines, variant, options.device, self.states)

    def finish(self, tolerances: Mapping[str, Tolerance] | None) -> "Compilation":
        """Tunes if asked, then verifies unless there are no tolerances.

        Without the source, the oracle is the graph itself, and engines that were verified on this
        kind of GPU before are not verified again.
        """
        self._refuse_fallbacks()
        captured, given = self.captured, self.given
        if given is not None and self.options.tune:
            searches = [
                tuned(nodes, executable, self.options, timer(given, variant, self.states))
                for nodes, executable, variant in zip(
                    captured.nodes, self.executables, captured.variants, strict=True
                )
            ]
            self._settle("tune", searches)
        if tolerances is not None and given is not None:
            self._verify(self._trials, tolerances)
        elif tolerances and captured.verified is not None and self._keys() - captured.verified:
            try:
                with self._lowering():
                    source, variants = graph_as_source(captured)
                self._verify([Trials(source, each) for each in variants], tolerances)
            except SourceFails as error:
                self.captured = dataclasses.replace(self.captured, agreement=[])
                cause = str(error).partition("; ")[0]
                log.warning("poros_py: the engines are not verified: %s", cause)
        return self

    def _verify(self, trials: Sequence[Trials], tolerances: Mapping[str, Tolerance]) -> None:
        """Repairs what differs from the source, or raises."""
        say("Running the source")
        captured, verifiers, searches = self.captured, [], []
        for index, (each, executable) in enumerate(zip(trials, self.executables, strict=True)):
            verifiers.append(verifier := Verifier(captured, index, each, tolerances, self.states))
            nodes = captured.nodes[index]
            searches.append(pinning.verified(nodes, executable, self.options, verifier, each))
        self._settle("verify", searches)
        agreement = [each for verifier in verifiers for each in verifier.agreement]
        self.captured = dataclasses.replace(
            self.captured, verified=self._keys(), agreement=agreement
        )

    def _keys(self) -> frozenset[str]:
        plans = [engine.plan for each in self.executables for engine in each.engines]
        return frozenset(key for plan in plans for key in (plan.key, plan.kernels_key))

    def _refuse_fallbacks(self) -> None:
        found = dict.fromkeys(x for each in self.executables for x in each.program.fallbacks)
        unwanted = [f"\n  {each}" for each in found if not each.reason.endswith(ASKED_FOR)]
        if unwanted and not self.options.fallback:
            raise PorosError(
                "some ops do not convert; allow fallback, or write converters for them:"
                + "".join(unwanted)
            )


def _preparing(trials: Sequence[Trials]) -> Iterator[None]:
    """Runs the source model for one more trial at each step."""
    for each in trials:
        while True:
            with TRACING:
                if not each.prepare():
                    break
            yield
