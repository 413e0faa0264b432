"""A tensor's statistics: from a statistics task's six numbers, or with numpy."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gerund.drivers.host import count_bins
from gerund.graph import Array
from gerund.graph.containers import items_of, kind_of
from gerund.graph.dtypes import STRING
from gerund.wire.records import Stats


def from_sums(sums: Sequence[float], size: int) -> Stats:
    low, high, total, squares, nans, infs, *counts = sums
    histogram = [int(count) for count in counts] or None
    finite = size - nans - infs
    if not finite:
        return Stats(math.nan, math.nan, math.nan, 0.0, int(nans), int(infs), histogram)
    return Stats(low, high, total / finite, math.sqrt(squares), int(nans), int(infs), histogram)


def measure(array: Array, bins: int = 0) -> Stats:
    """Complex numbers count by their magnitude, and strings by their length."""
    values = _real_elements(array)
    with np.errstate(all="ignore"):
        finite = _finite(values)
        nans = int(np.isnan(values).sum()) if finite.size < values.size else 0
        sums = (
            float(finite.min(initial=np.inf)),
            float(finite.max(initial=-np.inf)),
            float(finite.sum(dtype=np.float64)),
            float(np.einsum("i,i", finite, finite, dtype=np.float64)),
        )
    stats = from_sums((*sums, nans, values.size - finite.size - nans), values.size)
    return with_histogram(stats, array, bins) if bins else stats


def with_histogram(stats: Stats, array: Array, bins: int) -> Stats:
    finite = _finite(_real_elements(array)).astype(np.float64)
    return replace(stats, histogram=count_bins(finite, stats.min, stats.max, bins))


def _real_elements(array: Array) -> Array:
    if kind_of(array.dtype):
        return np.concatenate([np.empty(0), *map(_real_elements, items_of(array))])
    if array.dtype == STRING:
        return np.fromiter(map(len, array.flat), np.float64, array.size)
    values = np.abs(array.ravel("K")) if array.dtype.kind == "c" else array.ravel("K")
    if values.dtype in (np.float32, np.float64):
        return values
    return values.astype(np.float32 if values.itemsize <= 2 else np.float64)


def _finite(values: Array) -> Array:
    keep = np.isfinite(values)
    return values if keep.all() else values[keep]
