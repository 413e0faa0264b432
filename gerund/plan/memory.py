"""Gives out offsets in the arena."""

from collections.abc import Sequence
from typing import NamedTuple

from gerund.plan.tasks import ALIGNMENT

# Steps are bucketed so that a long lifetime is cheap to note and a long chain stays linear.
_BUCKET = 16


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def assign_offsets(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each, and the arena's size: largest first, each in the lowest gap that fits."""
    offsets = [0] * len(lifetimes)
    buckets: dict[int, list[tuple[int, int, int, int]]] = {}
    size = 0
    sizes = [aligned(lifetime.nbytes) for lifetime in lifetimes]
    for index in sorted(range(len(lifetimes)), key=sizes.__getitem__, reverse=True):
        nbytes, (_, first, last) = sizes[index], lifetimes[index]
        mine = [buckets.setdefault(b, []) for b in range(first // _BUCKET, last // _BUCKET + 1)]
        taken = [p for bucket in mine for p in bucket if p[2] <= last and first <= p[3]]
        offset = 0
        for start, stop, _, _ in sorted(taken):
            if start - offset >= nbytes:
                break
            offset = max(offset, stop)
        offsets[index] = offset
        size = max(size, offset + nbytes)
        for bucket in mine:
            bucket.append((offset, offset + nbytes, first, last))
    return offsets, size


def peak_bytes(lifetimes: Sequence[Lifetime]) -> int:
    """The most bytes alive at once, which no arena can undercut."""
    changes = sorted(
        change for n, first, last in lifetimes for change in ((first, n), (last + 1, -n))
    )
    alive = peak = 0
    for _, nbytes in changes:
        alive += nbytes
        peak = max(peak, alive)
    return peak
