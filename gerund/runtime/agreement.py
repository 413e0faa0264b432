"""How far an answer lies from the expected one, in one number that a tolerance can bound."""

import math
from collections.abc import Mapping

import numpy as np

from gerund.graph import Array
from gerund.graph.conversion import is_float, widened

# An error this small is rounding, even where the expected values are all but zero.
_NEGLIGIBLE = 1e-7


def tensor_error(found: Array, expected: Array) -> float:
    """The relative L2 error of floats, and for other types the share of elements that differ.

    It is infinite if the shapes differ, or where NaN or Inf is on one side only.
    """
    if found.shape != expected.shape:
        return math.inf
    if not all(is_float(a.dtype) or a.dtype.kind == "c" for a in (found, expected)):
        return float(np.mean(found != expected)) if expected.size else 0.0
    ours, theirs = as_doubles(found), as_doubles(expected)
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not finite.all():
        if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            return math.inf
        ours, theirs = ours[finite], theirs[finite]
    return relative_distance(ours, theirs)


def worst_output(found: Mapping[str, Array], expected: Mapping[str, Array]) -> tuple[float, str]:
    """The largest error among the expected outputs, and that output's name."""
    errors = ((tensor_error(found[name], array), name) for name, array in expected.items())
    return max(errors, default=(0.0, ""))


def relative_distance(ours: Array, theirs: Array) -> float:
    """Of two vectors of finite doubles."""
    with np.errstate(all="ignore"):
        gaps = np.abs(ours - theirs)
        # Scaled, so that squares do not overflow.
        largest = gaps.max(initial=0)
        if largest <= _NEGLIGIBLE:
            return 0.0
        distance = float(np.linalg.norm(gaps / largest) / np.linalg.norm(theirs / largest))
    return math.inf if math.isnan(distance) else distance


def as_doubles(array: Array) -> Array:
    """A flat copy, with the parts of complex numbers apart."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    return widened(array).astype(np.float64, order="C").ravel()
