"""Gives out offsets in the arena."""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from gerund.graph.traced import current, is_traced, most, require
from gerund.plan.tasks import ALIGNMENT

# Tasks are bucketed so that a long lifetime is cheap to note and a long chain stays linear.
_BUCKET = 16
# An order that was chosen at other sizes serves while the arena is at most this many sixteenths
# of the bytes that are alive at once, or is too small to be worth another plan.
_MOST_SIXTEENTHS = 20
_SMALL_ARENA = 2**18


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int


def aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def lay_out_arena(lifetimes: Sequence[Lifetime]) -> tuple[list[int], int]:
    """An offset for each, and the arena's size.

    Traced sizes keep the order that suits their current values: each block starts where the
    highest of those below it ends, which keeps them apart at every size.
    """
    sizes = [aligned(lifetime.nbytes) for lifetime in lifetimes]
    spans = [(first, last) for _, first, last in lifetimes]
    # A block that is empty now needs its place in the order too.
    now = [max(current(size), ALIGNMENT * is_traced(size)) for size in sizes]
    offsets, total, neighbours = _place(now, spans)
    if not any(map(is_traced, sizes)):
        return offsets, total
    ends = [0] * len(sizes)
    # For each block, a bit for every block that is known to end below it.
    lower = [0] * len(sizes)
    ranked = sorted(range(len(sizes)), key=offsets.__getitem__)
    ranks = {index: rank for rank, index in enumerate(ranked)}

    def top(blocks: Iterable[int]) -> tuple[int, int]:
        end = covered = 0
        for other in sorted(blocks, key=ranks.__getitem__, reverse=True):
            if not covered >> other & 1:
                end = most(end, ends[other]) if covered else ends[other]
                covered |= lower[other] | 1 << other
        return end, covered

    for index in ranked:
        offsets[index], lower[index] = top(n for n in neighbours[index] if ranks[n] < ranks[index])
        ends[index] = offsets[index] + sizes[index]
    total, peak = top(ranked)[0], peak_bytes(list(map(Lifetime, sizes, *zip(*spans, strict=True))))
    sixteenths = _MOST_SIXTEENTHS
    if 16 * current(total) > sixteenths * current(peak):
        # Even a fresh order wastes more, so an eighth more than that is allowed.
        sixteenths = 18 * current(total) // current(peak) + 1
    require(total <= most(peak * sixteenths // 16, _SMALL_ARENA))
    return offsets, total


def _place(
    sizes: Sequence[int], spans: Sequence[tuple[int, int]]
) -> tuple[list[int], int, list[set[int]]]:
    """Largest first, each in the lowest gap that fits. Also gives who is alive with whom."""
    offsets = [0] * len(sizes)
    neighbours: list[set[int]] = [set() for _ in sizes]
    buckets: dict[int, list[tuple[int, int, int, int, int]]] = {}
    total = 0
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        nbytes, (first, last) = sizes[index], spans[index]
        mine = [buckets.setdefault(b, []) for b in range(first // _BUCKET, last // _BUCKET + 1)]
        taken = sorted({p for bucket in mine for p in bucket if p[2] <= last and first <= p[3]})
        offset = 0
        for start, stop, _, _, _ in taken:
            if start - offset >= nbytes:
                break
            offset = max(offset, stop)
        for _, _, _, _, other in taken:
            neighbours[index].add(other)
            neighbours[other].add(index)
        offsets[index] = offset
        total = max(total, offset + nbytes)
        for bucket in mine:
            bucket.append((offset, offset + nbytes, first, last, index))
    return offsets, total, neighbours


def peak_bytes(lifetimes: Sequence[Lifetime]) -> int:
    """The most bytes alive at once, which no arena can undercut."""
    starts = [(first, True, nbytes) for nbytes, first, _ in lifetimes]
    ends = [(last + 1, False, nbytes) for nbytes, _, last in lifetimes]
    alive = peak = 0
    is_rising = False
    for _, is_start, nbytes in sorted(starts + ends, key=itemgetter(0, 1)):
        if is_rising and not is_start:
            peak = most(peak, alive)
        alive, is_rising = alive + nbytes if is_start else alive - nbytes, is_start
    return peak
