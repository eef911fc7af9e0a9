"""Finds overrides under which every engine builds."""

import dataclasses
from collections.abc import Generator, Sequence
from pathlib import Path

from torch.fx import Node
from torch.fx.node import map_arg

from poros_py.builder.keys import Settings
from poros_py.builder.reproducer import write_reproducer
from poros_py.graph.types import type_of
from poros_py.options import Options
from poros_py.overrides import Overrides
from poros_py.program import Failure, Stall
from poros_py.progress import say
from poros_py.runtime.executable import Executable

MAX_NARROWED = 16
"""After this many failures, an engine that still fails goes to PyTorch whole."""
PIECES = 4
"""Of an engine that stalls for no known reason. Each further stall costs a whole time limit."""

Outcome = Executable | list[Failure]
Search = Generator[Overrides, Outcome, Executable]
"""Yields overrides to try, is sent what came of them, and returns the executable it settles on."""


def around_failures(nodes: Sequence[Node], overrides: Overrides, options: Options) -> Search:
    """Cuts an engine that stalls into smaller ones, and moves an op that fails to PyTorch."""
    narrowed = 0
    while isinstance(failures := (yield overrides), list):
        stalls = [each for each in failures if isinstance(each, Stall)]
        for stall in stalls:
            overrides = around_stall(overrides, stall, options)
        if failures and not stalls:  # With none, a plan from the cache is to be built again.
            failure, keys = failures[0], set(failures[0].keys)
            if (narrowed := narrowed + 1) < MAX_NARROWED:
                key, failure = yield from _first_to_fail(len(nodes), overrides, failure)
                keys = {each for each in keys if _outline(nodes[each]) == _outline(nodes[key])}
            _report(failure, options)
            overrides = overrides.with_torch(keys, str(failure))
    return failures


def around_stall(overrides: Overrides, stall: Stall, options: Options) -> Overrides:
    """Cuts the engine, or gives it to PyTorch if it cannot be cut further."""
    _report(stall, options)
    keys = stall.keys
    evenly = [keys[len(keys) * piece // PIECES] for piece in range(1, PIECES)]
    for places in (stall.cuts, evenly):
        if starts := set(places) - {keys[0], *overrides.cuts}:
            return overrides.with_cuts(starts, str(stall))
    cuts = {key: reason for key, reason in overrides.cuts.items() if key not in keys}
    return dataclasses.replace(overrides, cuts=cuts).with_torch(keys, str(stall))


def _first_to_fail(
    count: int, overrides: Overrides, failure: Failure
) -> Generator[Overrides, Outcome, tuple[int, Failure]]:
    """Bisects for the op that ends the shortest start of the engine that still fails."""
    keys = sorted(failure.keys)
    good, bad = 0, len(keys)
    while bad - good > 1:
        say(f"An engine fails; {bad - good} ops may be at fault")
        middle = (good + bad) // 2
        outcome = yield overrides.with_torch(range(keys[middle], count), "on trial")
        failures = outcome if isinstance(outcome, list) else []
        if again := next((each for each in failures if set(each.keys) & set(keys)), None):
            bad, failure = middle, again
        else:
            good = middle
    return keys[bad - 1], failure


def _report(failure: Failure, options: Options) -> None:
    if options.repro_dir is not None and failure.network is not None:
        settings = Settings(options.workspace_bytes, options.describes_layers)
        write_reproducer(Path(options.repro_dir), failure.network, str(failure), settings)


def _outline(node: Node) -> str:
    return repr((node.target, map_arg((node.args, node.kwargs), type_of)))
