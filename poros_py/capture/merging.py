"""Lets one graph serve the sizes of another, where the two do the same work.

A model often asks about a size, most often whether it is 1, and goes on alike for both answers.
"""

import dataclasses

from poros_py.capture.numbering import Numbering
from poros_py.graph.guards import all_hold, probe_points
from poros_py.graph.variant import Variant


def merged(known: Variant, other: Variant) -> Variant | None:
    """`known`, holding where `other` does too; None if it would do something else there."""
    probed = probe_points(known.ranges, (*known.guards, *other.guards))
    points = [sizes for sizes in probed if all_hold(other.guards, sizes)]
    broken = {guard for guard in known.guards if not all(map(guard.holds, points))}
    shapes_the_engine = any(guard.on_emptiness or guard.ties_two_sizes for guard in broken)
    if not points or shapes_the_engine or known.outputs != other.outputs:
        return None
    work = Numbering(points)
    try:
        if work.of(known.graph) != work.of(other.graph):
            return None
    except ZeroDivisionError:
        return None
    guards = tuple(
        dataclasses.replace(guard, unless=(*guard.unless, other.guards))
        if guard in broken
        else guard
        for guard in known.guards
    )
    return dataclasses.replace(known, guards=guards)
