"""Keeping a number of requests in flight, and timing each."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from gerund.errors import Code, GerundError
from gerund.wire.models import Outputs

# A daemon under load may answer these. Anything else would only repeat, so it ends the run.
_COUNTED = frozenset({Code.OVERLOADED, Code.DEADLINE_EXCEEDED})
_PAUSE_AFTER_FAILURE = 0.001


@dataclass(slots=True)
class Timings:
    # Per successful request: seconds in all, queued and computing, then the size of its batch.
    samples: list[tuple[float, float, float, int]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def failures_by_code(self) -> dict[str, int]:
        return dict(Counter(self.failures))


def generate_load(
    senders: Sequence[Callable[[], Outputs]],
    *,
    seconds: float,
    requests: float,
    progress: Callable[[int], None],
) -> Timings:
    """Call each sender in a loop of its own, until the time or the requests are used up."""
    timings, tickets, stop = Timings(), itertools.count(), threading.Event()
    started = time.perf_counter()

    def keep_sending(send: Callable[[], Outputs]) -> None:
        while not stop.is_set() and next(tickets) < requests:
            sent = time.perf_counter()
            try:
                reply = send()
            except GerundError as error:
                if error.code not in _COUNTED:
                    stop.set()
                    raise
                timings.failures.append(error.code)
                stop.wait(_PAUSE_AFTER_FAILURE)
            else:
                took = time.perf_counter() - sent
                timings.samples.append(
                    (took, reply.queue_time, reply.compute_time, reply.batch_size)
                )
            if time.perf_counter() - started >= seconds:
                return

    with ThreadPoolExecutor(len(senders)) as pool:
        try:
            loops = [pool.submit(keep_sending, send) for send in senders]
            while wait(loops, timeout=0.25).not_done:
                progress(len(timings.samples))
        finally:
            stop.set()
    timings.seconds = time.perf_counter() - started
    for loop in loops:
        loop.result()
    return timings
