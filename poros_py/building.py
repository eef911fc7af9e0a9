"""A recipe's engines: built, tuned and verified."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

import poros_py.converters  # noqa: F401
from poros_py.assembly.assembler import Assembler, Assembly, Overrides, explained
from poros_py.assembly.recipe import Recipe
from poros_py.assembly.shortcut import Shortcut, assembly_by, lowering_key, shortcut_of
from poros_py.assembly.tuning import seconds_per_call, tuned
from poros_py.capture.state import preserved
from poros_py.errors import PorosError
from poros_py.frontends.compile_inputs import CompileInputs
from poros_py.frontends.source import Source
from poros_py.graph.inputs import Input
from poros_py.graph.symbols import corner
from poros_py.lowering.legalizer import ASKED_FOR
from poros_py.network.registry import load_entry_points
from poros_py.report import Report
from poros_py.runtime.dispatch import Dispatcher
from poros_py.runtime.engine import Engine
from poros_py.verification.comparison import Tolerance
from poros_py.verification.samples import sample_inputs, sizes_to_try
from poros_py.verification.trial import SourceFails, Trial, trials_for
from poros_py.verification.verifier import TOLERANCES, Verifier, coarsest_precision

log = logging.getLogger("poros_py")


class Build:
    """`known` holds plans and kernels by their keys, and `shortcuts` are by variant."""

    def __init__(
        self,
        recipe: Recipe,
        known: Mapping[str, bytes] | None = None,
        shortcuts: Mapping[int, Shortcut] | None = None,
    ) -> None:
        load_entry_points()
        self._recipe = recipe
        self.options = recipe.options
        self.states: dict[int, torch.Tensor] = {}
        self._site = self.options.site()
        self._site.store.saved.update(known or {})
        self.assemblers = [
            Assembler(each, self.options, self.states, self._site) for each in recipe.variants
        ]
        self._lowering_key = lowering_key(self.options.device)
        self.assemblies = [
            self._assemble(index, (shortcuts or {}).get(index))
            for index in range(len(recipe.variants))
        ]
        self._site.store.saved.clear()
        if not self.options.fallback:
            _refuse_fallbacks(self.assemblies)

    def _assemble(self, index: int, shortcut: Shortcut | None) -> Assembly:
        assembler, overrides = self.assemblers[index], self._recipe.overrides[index]
        known = (
            assembly_by(shortcut, assembler.variant, overrides, self._site) if shortcut else None
        )
        return known or assembler.assemble(overrides)

    @property
    def recipe(self) -> Recipe:
        overrides = [assembly.overrides for assembly in self.assemblies]
        return dataclasses.replace(self._recipe, overrides=overrides)

    @property
    def engines(self) -> list[Engine]:
        return [engine for assembly in self.assemblies for engine in assembly.route.engines]

    def dispatcher(self) -> Dispatcher:
        routes = [assembly.route for assembly in self.assemblies]
        return Dispatcher(self._recipe.signature, routes, self._recipe.home)

    def artifacts(self) -> dict[str, bytes]:
        """The plans and kernels, by their keys."""
        return {key: data for engine in self.engines for key, data in engine.artifacts().items()}

    def shortcuts(self) -> tuple[str | None, dict[int, Shortcut]]:
        """Where they hold, and each by its variant. Verification would need the lowered graph."""
        verified = self._recipe.verified
        if self._lowering_key is None or (verified is not None and not self._keys() <= verified):
            return None, {}
        found = enumerate(map(shortcut_of, self.assemblies))
        return self._lowering_key, {index: shortcut for index, shortcut in found if shortcut}

    def report(self) -> Report:
        recipe = self._recipe
        report = Report(recipe.name, self.options.executor, self.options.precision)
        report.conditions, report.agreement = list(recipe.conditions), list(recipe.agreement)
        for assembler, assembly in zip(self.assemblers, self.assemblies, strict=True):
            report.engines += assembly.engines
            report.fallbacks += assembly.fallbacks
            report.rewrites = list(dict.fromkeys([*report.rewrites, *assembly.rewrites]))
            report.kept_in_float32 += [
                explained(assembler.nodes[key], reason)
                for key, reason in sorted(assembly.overrides.in_float32.items())
                if assembler.nodes[key].op == "call_function"
            ]
        return report

    def tune(self, request: CompileInputs) -> None:
        for index, assembler in enumerate(self.assemblers):
            opt, served = corner(assembler.variant.ranges, "opt"), sizes_to_try(assembler.variant)
            sizes = opt if opt in served else served[-1]
            samples = sample_inputs(request.signature, request.given, sizes)
            inputs = [sample.to(self.options.device, copy=True) for sample in samples]
            seconds = functools.partial(self._seconds, inputs, sizes)
            self.assemblies[index] = tuned(assembler, self.assemblies[index], seconds)

    def _seconds(self, inputs: list[torch.Tensor], sizes: Any, assembly: Assembly) -> float:
        device = self.options.device
        with preserved(torch.nn.Module(), self.states.values()):
            return seconds_per_call(lambda: assembly.route(inputs, sizes, device), device)

    def verify(self, request: CompileInputs, tolerances: Mapping[str, Tolerance]) -> None:
        """Repairs what differs from the request's source, or raises."""
        self._verify(lambda assembler: trials_for(request, assembler.variant), tolerances)

    def _verify(
        self, trials: Callable[[Assembler], list[Trial]], tolerances: Mapping[str, Tolerance]
    ) -> None:
        agreement = []
        for index, assembler in enumerate(self.assemblers):
            verifier = Verifier(
                assembler, trials(assembler), tolerances[coarsest_precision(assembler)]
            )
            self.assemblies[index] = verifier.verified(self.assemblies[index])
            agreement += verifier.agreement
        self._recipe = dataclasses.replace(self._recipe, verified=self._keys(), agreement=agreement)

    def verify_what_is_new(self) -> None:
        """Compares with the graph, run in PyTorch, unless these engines were verified here."""
        verified = self._recipe.verified
        is_known = all(engine.keys for engine in self.engines)
        if verified is None or (is_known and self._keys() <= verified):
            return
        try:
            self._verify(self._trials_of_the_graph, TOLERANCES)
        except SourceFails as error:
            self._recipe = dataclasses.replace(self._recipe, agreement=[])
            log.warning("poros_py: the engines are not verified: %s", str(error).partition("; ")[0])

    def _keys(self) -> frozenset[str]:
        return frozenset(key for engine in self.engines for key in engine.keys or ())

    def _trials_of_the_graph(self, assembler: Assembler) -> list[Trial]:
        recipe, device = self._recipe, self.options.device
        states: dict[int, torch.Tensor] = {}
        oracle = Assembler(assembler.variant, self.options, states, self._site)
        route = oracle.assemble(
            Overrides().with_torch(range(len(oracle.nodes)), "the oracle")
        ).route
        source = Source(
            recipe.name, "PyTorch", torch.nn.Module(), Dispatcher(recipe.signature, [route], device)
        )
        given = recipe.examples or [
            Input(min=shape, max=shape, dtype=type.dtype)
            for type in recipe.signature.inputs.values()
            for shape in [type.shape_at(corner(recipe.signature.ranges, "min"))]
        ]
        variant = dataclasses.replace(assembler.variant, written=tuple(states.values()))
        return trials_for(CompileInputs(source, recipe.signature, given, device), variant)


def _refuse_fallbacks(assemblies: Iterable[Assembly]) -> None:
    fallbacks = dict.fromkeys(each for assembly in assemblies for each in assembly.fallbacks)
    if unwanted := [f"\n  {each}" for each in fallbacks if not each.reason.endswith(ASKED_FOR)]:
        raise PorosError(
            "some ops do not convert; allow fallback, or write converters for them:"
            + "".join(unwanted)
        )
