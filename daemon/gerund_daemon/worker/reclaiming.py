"""Gives memory back to the system once requests have stopped needing it."""

import ctypes
import math
from collections.abc import Callable

# Touching the memory again costs page faults, so it stays until a whole period has done without.
_PERIOD_SECONDS = 3.0
_WORTHWHILE_BYTES = 16 << 20


class Reclaimer:
    """Compares the most that any run needed in each period with the most since `give_back`."""

    def __init__(self, give_back: Callable[[], None]) -> None:
        self._give_back = give_back
        self._held = self._recent = 0
        # When `review` is next due, on the clock of `time.monotonic`.
        self.deadline = math.inf

    def note(self, nbytes: int, now: float) -> None:
        """A run needed this much memory, which it no longer needs."""
        if nbytes > self._recent:
            self._recent, self._held = nbytes, max(self._held, nbytes)
            if self._held >= _WORTHWHILE_BYTES:
                self.deadline = min(self.deadline, now + _PERIOD_SECONDS)

    def review(self, now: float) -> None:
        if self._held - self._recent >= max(_WORTHWHILE_BYTES, self._recent):
            self._give_back()
            self._held = self._recent
        self._recent = 0
        self.deadline = now + _PERIOD_SECONDS if self._held >= _WORTHWHILE_BYTES else math.inf


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB for reuse. Other C libraries lack the call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
