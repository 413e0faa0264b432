"""Counts the bytes of requests and answers that the daemon holds."""

from typing import Self

import trio

from gerund.errors import Code, GerundError

# Seconds between looks at whether all answers have left.
_LOOK_EVERY = 0.01


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        # Requests whose claim is open, however few bytes they hold.
        self.open_requests = 0
        # Goes up whenever a claim's bytes move.
        self.progress = 0

    def check(self, size: int, replacing: int = 0) -> None:
        """Raise unless `size` bytes fit, in place of `replacing` that are held now."""
        if size > self.limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"the request needs {size} bytes; max_held_bytes is {self.limit}",
            )
        if size > replacing and self.held - replacing + size > self.limit:
            raise GerundError(
                Code.OVERLOADED,
                f"the daemon holds {self.held} bytes and has no room for {size - replacing} more "
                f"(max_held_bytes is {self.limit}); try again",
            )

    async def wait_empty(self, stall: float) -> None:
        """Until every answer has left, or no byte has moved for `stall` seconds."""
        progress, moved_at = self.progress, trio.current_time()
        while (self.held or self.open_requests) and trio.current_time() - moved_at < stall:
            await trio.sleep(_LOOK_EVERY)
            if progress != self.progress:
                progress, moved_at = self.progress, trio.current_time()


class Claim:
    """The bytes of one request, counted once from its first byte to the last of its answer.

    `with Claim(budget)` gives them back at the end, and makes a stopping daemon wait for that.
    """

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def __enter__(self) -> Self:
        self._budget.open_requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.open_requests -= 1
        self.settle(0)

    def check(self, size: int) -> None:
        """Raise as `resize` would, and hold nothing more."""
        self._budget.check(size, self.size)

    def grow(self, size: int) -> None:
        """Hold `size` bytes more, or raise `overloaded` or `resource_exhausted`."""
        self.resize(self.size + size)

    def resize(self, size: int) -> None:
        """Hold `size` bytes in all, or raise as `grow` does."""
        budget = self._budget
        held = budget.held + size - self.size
        if held > budget.limit:
            budget.check(size, self.size)
        budget.held, self.size = held, size
        budget.progress += 1

    def settle(self, size: int) -> None:
        """Hold `size` bytes in all. For bytes that exist already, so it never refuses."""
        self._budget.held += size - self.size
        self._budget.progress += 1
        self.size = size

    def note_progress(self) -> None:
        """Part of the answer has left, so a stopping daemon waits on."""
        self._budget.progress += 1
