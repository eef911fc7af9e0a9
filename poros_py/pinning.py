"""Builds and verifies the profiles that make dynamic shapes fast, or gives them up.

An engine that fails or is wrong with them is repaired without them, which is far quicker. They are
then tried once more.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from torch.fx import Node

from poros_py.builder.failures import Search, around_failures, around_stall
from poros_py.graph.symbols import Sizes
from poros_py.graph.variant import Variant
from poros_py.options import Options
from poros_py.overrides import Overrides, Profiles
from poros_py.program import EngineSpec, Stall
from poros_py.runtime.executable import Executable
from poros_py.verification.samples import served_sizes, sizes_to_try
from poros_py.verification.trial import SourceFails, Trials
from poros_py.verification.verifier import Finding, Verifier


def built(nodes: Sequence[Node], overrides: Overrides, options: Options) -> Search:
    """Settles on an executable that builds, with the overrides' profiles if those do too."""
    if wanted := overrides.profiles:
        if isinstance(outcome := (yield overrides), Executable):
            return outcome
        for failure in outcome:  # Such a chain would stall again without the profiles.
            if isinstance(failure, Stall) and failure.cuts:
                overrides = around_stall(overrides, failure, options)
        overrides = dataclasses.replace(overrides, profiles=Profiles())
    general = yield from around_failures(nodes, overrides, options)
    return (yield from _pinned_again(general, wanted, lambda _: "")) if wanted else general


def verified(
    nodes: Sequence[Node],
    executable: Executable,
    options: Options,
    verifier: Verifier,
    trials: Trials,
) -> Search:
    """Settles on an executable that verifies in every profile."""

    def mismatch(pinned: Executable) -> Finding | str | None:
        try:
            more = trials.at(_sizes_of_profiles(trials.variant, pinned))
            return verifier.first_mismatch(pinned, more)
        except SourceFails as error:
            return str(error).partition("; ")[0]

    overrides = executable.program.overrides
    wanted = overrides.profiles
    if any(spec.pinned or spec.warm for spec in executable.program.engines):
        if not (finding := mismatch(executable)):
            return executable
        overrides = dataclasses.replace(overrides, profiles=Profiles())
        if isinstance(finding, Finding):
            executable = yield from verifier.rebuilt(finding, overrides)
        else:
            executable = yield from around_failures(nodes, overrides, options)
        general = yield from verifier.search(executable)
        agreement = verifier.agreement
        if (executable := (yield from _pinned_again(general, wanted, mismatch))) is general:
            verifier.agreement = agreement
        return executable
    # A repair may make an engine that would be pinned, and so unverified.
    _set_profiles(executable, Profiles(note=wanted.note))
    return (yield from verifier.search(executable))


def _pinned_again(
    general: Executable, wanted: Profiles, mismatch: Callable[[Executable], object]
) -> Search:
    outcome = yield dataclasses.replace(general.program.overrides, profiles=wanted)
    if isinstance(outcome, Executable) and not (why := mismatch(outcome)):
        return outcome
    if isinstance(outcome, list):
        why = str(next(iter(outcome), "TensorRT cannot load the plan"))
    _set_profiles(
        general, Profiles(note=f"No shape is pinned, because with pinned profiles: {why}")
    )
    return general


def _set_profiles(executable: Executable, profiles: Profiles) -> None:
    """Changes what an executable says that it was made from. It must have no pinned profile."""
    overrides = dataclasses.replace(executable.program.overrides, profiles=profiles)
    executable.program = dataclasses.replace(executable.program, overrides=overrides)


def _sizes_of_profiles(variant: Variant, executable: Executable) -> Iterator[Sizes]:
    """Sizes for each way that an engine can run and that the usual trials do not reach.

    The ways are: each pinned profile, each warm shape, a padded call and the range's profile.
    The simulator computes alike in all but the padded call.
    """
    specs, is_real = executable.program.engines, executable.device.type == "cuda"

    def ways(sizes: Sizes) -> set[tuple[int, object]]:
        found = {(n, _way(spec, sizes)) for n, spec in enumerate(specs) if spec.pinned or spec.warm}
        return found if is_real else {each for each in found if each[1] == "padded"}

    tried = {way for sizes in sizes_to_try(variant) for way in ways(sizes)}
    profiles = executable.program.overrides.profiles
    for sizes in (
        *profiles.pinned,
        *profiles.warm,
        *executable.program.rungs,
        *served_sizes(variant),
    ):
        if new := ways(sizes) - tried:
            tried |= new
            yield sizes


def _way(spec: EngineSpec, sizes: Sizes) -> object:
    own = {symbol: sizes[symbol] for symbol in spec.symbols}
    if own in (fixed := (*spec.pinned, *spec.warm)):
        return fixed.index(own)
    return "padded" if spec.rung_for(sizes) else "range"
