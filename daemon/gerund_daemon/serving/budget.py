"""Counts the bytes of requests and replies that the daemon holds."""

from collections.abc import Iterator
from contextlib import contextmanager

from gerund.errors import Code, GerundError


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0

    def check(self, size: int) -> None:
        if size > self.limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"the request's bytes number {size}; max_held_bytes is {self.limit}",
            )
        if self.held + size > self.limit:
            raise GerundError(
                Code.OVERLOADED,
                f"the daemon holds {self.held} bytes and has no room for {size} more "
                f"(max_held_bytes is {self.limit}); try again",
            )

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        self.check(size)
        self.held += size
        try:
            yield
        finally:
            self.held -= size
