"""Noticing that a worker was stopped by a signal.

This asks the kernel and not the worker, so one that is in a long run, or starved of CPU, is
never mistaken for one that is stopped.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import trio

_LONGEST_PAUSE = 2.0
# Places in /proc/PID/stat, counted from the end of the command's name.
_STATE, _USER_TIME, _SYSTEM_TIME = 0, 11, 12


async def wait_stopped(pid: int, limit: Callable[[], float]) -> None:
    """Return once the process, or one that it started, has stood still for `limit()` seconds."""
    # Counted in pauses and not by the clock, since the daemon may have been stopped as well.
    still: dict[tuple[int, int], float] = {}
    while True:
        pause = min(limit() / 10, _LONGEST_PAUSE)
        await trio.sleep(pause)
        # A throttle that keeps stopping and continuing a process shows in its CPU time.
        still = {key: still.get(key, 0) + pause for key in _stopped(pid)}
        if max(still.values(), default=0) >= limit():
            return


def _stopped(pid: int) -> Iterator[tuple[int, int]]:
    """Each stopped process from `pid` down, with the CPU time that it has had."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # "t" would be a debugger at work.
        if fields[_STATE] == b"T":
            yield pid, int(fields[_USER_TIME]) + int(fields[_SYSTEM_TIME])
        for rank in Path(f"/proc/{pid}/task/{pid}/children").read_bytes().split():
            yield from _stopped(int(rank))
