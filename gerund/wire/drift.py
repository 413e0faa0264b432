"""Whether a tensor's statistics have moved away from a baseline; see docs/watches.md."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

from gerund.wire.conditions import statistics_of
from gerund.wire.records import Record

FEWEST_BASELINE_REQUESTS = 30
WINDOW = 50

# No one request counts for more standard deviations than this, so outliers are no drift.
_MOST_DEVIATIONS = 4.0
# In standard errors. It is high because every window of every tensor is another chance of alarm.
_THRESHOLD = 7.0
# A statistic that never varied in the baseline is taken to vary by this part of its scale.
_LEAST_VARIATION = 1e-3


class Moments(NamedTuple):
    """Of one tensor in one run. Unlike extremes, they do not grow with a batch or a length."""

    mean: float
    mean_square: float

    @classmethod
    def of(cls, record: Record) -> Self | None:
        values = statistics_of(record)
        mean, square = values["mean"], values["rms"] * values["rms"]
        return cls(mean, square) if math.isfinite(mean) and math.isfinite(square) else None

    def spread_around(self, centre: float) -> float:
        """The elements' mean squared distance from it."""
        return self.mean_square - 2 * centre * self.mean + centre * centre


class Baseline(NamedTuple):
    """What is usual for one tensor, and each figure's standard deviation between requests."""

    requests: int
    mean: float
    mean_deviation: float
    spread: float
    spread_deviation: float

    @classmethod
    def of(cls, samples: Sequence[Moments]) -> Self:
        mean, mean_deviation = _centre([sample.mean for sample in samples])
        spread, spread_deviation = _centre([sample.spread_around(mean) for sample in samples])
        spread = max(spread, 0.0)
        least = _LEAST_VARIATION * (math.sqrt(spread) + _LEAST_VARIATION * abs(mean)) + 1e-30
        # The second term is above the rounding error of sums that were made in float32.
        least_spread = _LEAST_VARIATION * spread + 1e-5 * mean * mean + 1e-60
        deviations = max(mean_deviation, least), max(spread_deviation, least_spread)
        return cls(len(samples), mean, deviations[0], spread, deviations[1])


def _centre(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the standard deviation."""
    mean = sum(values) / len(values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) - 1)


class Drift:
    """Compares one tensor's latest runs with its baseline."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._limit = _THRESHOLD * math.sqrt(1 / WINDOW + 1 / baseline.requests)
        self._means, self._spreads = deque[float](maxlen=WINDOW), deque[float](maxlen=WINDOW)

    def add(self, moments: Moments) -> str | None:
        """What has drifted, if anything has."""
        usual = self._baseline
        spread = moments.spread_around(usual.mean)
        self._means.append(_clipped((moments.mean - usual.mean) / usual.mean_deviation))
        self._spreads.append(_clipped((spread - usual.spread) / usual.spread_deviation))
        if len(self._means) < WINDOW:
            return None
        if abs(sum(self._means)) > self._limit * WINDOW:
            return f"mean {moments.mean:.4g}, against {usual.mean:.4g} in the baseline"
        if abs(sum(self._spreads)) > self._limit * WINDOW:
            now, then = math.sqrt(max(spread, 0)), math.sqrt(usual.spread)
            return f"spread {now:.4g}, against {then:.4g} in the baseline"
        return None

    def start_afresh(self) -> None:
        self._means.clear()
        self._spreads.clear()


def _clipped(deviations: float) -> float:
    return max(-_MOST_DEVIATIONS, min(_MOST_DEVIATIONS, deviations))
