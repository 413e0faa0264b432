"""Real functions that numpy lacks."""

import math

import numpy as np

from gerund.graph import Array

_ERF_STEPS = 256
_ERF_SATURATION = 4.5
_ERF_KNOTS = np.arange(int(_ERF_SATURATION * _ERF_STEPS) + 1) / _ERF_STEPS
_ERF_VALUES = np.array([math.erf(knot) for knot in _ERF_KNOTS])
_ERF_SLOPES = 2 / math.sqrt(math.pi) * np.exp(-(_ERF_KNOTS**2))


def erf(x: Array) -> Array:
    if x.dtype != np.float32:
        return np.vectorize(math.erf, [np.float64])(x).astype(x.dtype)  # type: ignore[no-any-return]
    # Three Taylor terms around the nearest knot are exact to well below float32's precision.
    size = np.fmin(np.abs(x), _ERF_SATURATION).astype(np.float64)
    index = (size * _ERF_STEPS + 0.5).astype(np.intp)
    knot = _ERF_KNOTS[index]
    step = size - knot
    series = step * (1 + step * (step * (2 * knot * knot - 1) / 3 - knot))
    value = (_ERF_VALUES[index] + _ERF_SLOPES[index] * series).astype(np.float32)
    return np.where(np.isnan(x), x, np.copysign(value, x))


def sigmoid(x: Array) -> Array:
    decay = np.exp(-np.abs(x))
    return np.asarray(np.where(x >= 0, 1, decay) / (1 + decay))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def softmax(x: Array, axis: int | tuple[int, ...]) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return np.asarray(weights / weights.sum(axis, keepdims=True))


def log_softmax(x: Array, axis: int | tuple[int, ...]) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    # The largest element adds exactly 1 to the sum. Leaving it out keeps the digits of a
    # probability that is close to 1.
    peaks = shifted == 0
    rest = np.where(peaks, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return np.asarray(shifted - np.log1p(rest + (peaks.sum(axis, x.dtype, keepdims=True) - 1)))
