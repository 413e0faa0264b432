"""Memory straight from the operating system, so that freeing it gives it back."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import cast

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array

HUGE_PAGE = 2 << 20
_MOST_HEADROOM = 256 << 20


def address_of(array: Array) -> int:
    """numpy's C interface fixes this as an array's first field; `array.ctypes` is slow."""
    assert isinstance(array, np.ndarray)
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def addresses_of(arrays: Sequence[Array]) -> Iterator[int]:
    """`address_of` each, with no Python call for any: a decoder has over a hundred slots."""
    fields = map(object.__basicsize__.__add__, map(id, arrays))
    return map(attrgetter("value"), map(ctypes.c_size_t.from_address, fields))


def allocate(size: int) -> Array:
    """Zeroed, page-aligned bytes, on huge pages where they fill one: fewer TLB misses."""
    slack = HUGE_PAGE if size >= HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, max(size + slack, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise GerundError(Code.RESOURCE_EXHAUSTED, f"cannot allocate {size} bytes") from error
    memory = np.frombuffer(mapping, np.uint8)
    start = -address_of(memory) % HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size]


def discard(allocated: Array) -> None:
    """Give back the pages of what `allocate` made. They are zeros when next touched."""
    cast(mmap.mmap, _owner(allocated)).madvise(mmap.MADV_DONTNEED)


def _owner(array: Array) -> object:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner


def with_headroom(needed: int, held: int) -> int:
    """How much to allocate in place of `held` bytes, so that growing sizes seldom move.

    Pages that nobody touches cost nothing, and every move faults all of them in again.
    """
    return max(needed, min(2 * held, needed + _MOST_HEADROOM))


def drop_mapped_pages(array: Array) -> None:
    """If the array lies in a read-only file mapping, stop holding its pages in memory."""
    owner = _owner(array)
    if not isinstance(owner, mmap.mmap) or not memoryview(owner).readonly or not array.size:
        return
    low, high = np.lib.array_utils.byte_bounds(array)
    base = address_of(np.frombuffer(owner, np.uint8))
    start = (low - base) // mmap.PAGESIZE * mmap.PAGESIZE
    owner.madvise(mmap.MADV_DONTNEED, start, high - base - start)
