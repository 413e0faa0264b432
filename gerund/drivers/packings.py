"""The arrangements of weights that a driver made at load, which a later load can be given."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gerund.graph import Array


class Packing(NamedTuple):
    how: Hashable
    sources: Sequence[Array]
    result: Array


def packing_key(how: Hashable, sources: Iterable[Array]) -> Hashable:
    """Tells packings apart for as long as their sources live."""
    return how, *((a.ctypes.data, a.dtype, a.shape, a.strides) for a in sources)
