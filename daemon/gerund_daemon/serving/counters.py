"""What one model has served through every front. `status`, metrics and statistics all read this."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gerund.errors import Code
from gerund.wire.codec import Fields

OK = "ok"

_SECONDS = (*(round(step * 10.0**power, 6) for power in range(-4, 2) for step in (1, 2.5, 5)), 100)
_BATCH_SIZES = tuple(2**power for power in range(9))


@dataclass(slots=True)
class Durations:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds


class Histogram:
    """`counts[i]` values lay above `bounds[i - 1]`, up to `bounds[i]`. The last has no bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    @property
    def count(self) -> int:
        return sum(self.counts)

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Counters:
    """They belong to a model's name: they go on through swaps, and end with an unload."""

    def __init__(self) -> None:
        # Finished requests, by OK or their error's code.
        self.outcomes = Counter({OK: 0})
        # From a request's arrival in the queue to its answer.
        self.succeeded = Durations()
        self.failed = Durations()
        # Of the requests that succeeded.
        self.queue_seconds = Histogram(_SECONDS)
        self.compute_seconds = Histogram(_SECONDS)
        # Their rows if the model is batched, and otherwise one for each.
        self.inferences = 0
        # Runs that succeeded and their compute time, by the inferences that each made.
        self.executions = defaultdict[int, Durations](Durations)
        # How many requests went to the worker together.
        self.batch_sizes = Histogram(_BATCH_SIZES)
        # Of generation: "prompt" tokens, those of them that were "cached", and "generated" ones.
        self.tokens = Counter[str]()
        self.first_token_seconds = Histogram(_SECONDS)
        # Unix time at which the latest request ended, or 0.
        self.last_inference = 0.0
        self.overflows = 0
        self.watch_hits = 0
        self.dropped_records = 0
        self.lost_workers = 0

    def add_success(self, result: Fields, seconds: float, rows: int) -> None:
        self.outcomes[OK] += 1
        self.succeeded.add(seconds)
        self.queue_seconds.add(result["queue_time"])
        self.compute_seconds.add(result["compute_time"])
        if "first_token_time" in result:
            self.first_token_seconds.add(result["first_token_time"])
        self.inferences += rows
        self.overflows += "tripped" in result
        self.last_inference = time.time()

    def add_failure(self, code: str, seconds: float) -> None:
        self.outcomes[code] += 1
        self.failed.add(seconds)
        self.overflows += code == Code.NON_FINITE
        self.last_inference = time.time()
