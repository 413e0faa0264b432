"""Bounds on the time and memory of Python code that came with a model."""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class OutOfTime(BaseException):
    """Not an `Exception`, which Jinja swallows while it folds constants."""


@contextmanager
def bounded(seconds: float, memory: int) -> Iterator[None]:
    """Raise `OutOfTime` after so much CPU time, and `MemoryError` past so many further bytes.

    Both bounds hold for the whole process, so this is for the main thread, between runs.
    """

    def interrupt(*_: object) -> None:
        raise OutOfTime

    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    limits = [limit for limit in (*before, mapped + memory) if limit != resource.RLIM_INFINITY]
    handler = signal.signal(signal.SIGPROF, interrupt)
    resource.setrlimit(resource.RLIMIT_AS, (min(limits), before[1]))
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        signal.signal(signal.SIGPROF, handler)
