"""Where an index or a slice's end falls along an axis, by Python's rules."""

from poros_py.network.definition import MAX_VOLUME
from poros_py.network.size import Size


def position(index: Size, size: Size) -> Size:
    """An index that is negative counts from the end, and its sign may vary with the sizes."""
    return index + size * (-index).at_least(0).at_most(1)


def slice_bound(index: Size | None, size: Size) -> Size:
    """Where a slice starts or ends: one that is out of range means the nearer end. None is 0."""
    if index is None:
        return Size(0)
    return position(index.at_least(-MAX_VOLUME), size).at_least(0).at_most(size)
