"""The key/value caches of a model's sequences, within one limit, and those kept for later."""

import math
import time
from collections.abc import Iterable
from typing import NamedTuple

from gerund.runtime.decoding import Decoder, SequenceCache

_MOST_IDLE = 16
_IDLE_SECONDS = 300.0
# An idle cache is taken over if this share of it is of use. Otherwise that part is copied, so
# that a chat keeps its cache though others begin with the same system prompt.
_WORTH_TAKING = 0.75


class Prefix(NamedTuple):
    """A cache, and tokens that begin with those in it."""

    tokens: list[int]
    cache: SequenceCache

    def shared_with(self, tokens: list[int]) -> int:
        """How many tokens of the cache another sequence can use. It must run its last itself."""
        most = min(self.cache.length, len(tokens) - 1)
        if self.tokens[:most] == tokens[:most]:
            return most
        return next(i for i in range(most) if self.tokens[i] != tokens[i])


class CachePool:
    """Idle caches give way, oldest first, whenever a sequence needs their room."""

    def __init__(self, decoder: Decoder, most_bytes: int) -> None:
        self._decoder = decoder
        # The limit and what is held, as capacity in tokens.
        self._most = most_bytes // decoder.bytes_per_token
        self._in_use = self._in_idle = 0
        # Each with the time at which it is dropped.
        self._idle: list[tuple[Prefix, float]] = []

    @property
    def used_bytes(self) -> int:
        return self._in_use * self._decoder.bytes_per_token

    @property
    def idle_bytes(self) -> int:
        return self._in_idle * self._decoder.bytes_per_token

    @property
    def next_expiry(self) -> float:
        return self._idle[0][1] if self._idle else math.inf

    def take(
        self, tokens: list[int], length: int, running: Iterable[Prefix] | None
    ) -> SequenceCache | None:
        """A cache with room for `length` tokens, or None if there is no such room.

        It holds the longest start of `tokens` that an idle or `running` cache has. With None for
        those, it is empty.
        """
        capacity = self._decoder.capacity_for(length)
        if self._in_use + capacity > self._most:
            return None
        idle = [prefix for prefix, _ in self._idle]
        donors = [] if running is None else [*idle, *running]
        shared = [donor.shared_with(tokens) for donor in donors]
        if not any(shared):
            self._make_room(capacity)
            cache = self._decoder.new_cache()
        elif self._is_to_be_taken(best := shared.index(max(shared)), shared[best], capacity):
            cache = self._remove_idle(best)
            cache.truncate(shared[best])
            self._make_room(max(capacity, cache.capacity))
        else:
            self._make_room(capacity)
            cache = self._decoder.copy_of(donors[best].cache, shared[best], capacity)
        cache.reserve(capacity)
        self._in_use += cache.capacity
        return cache

    def grow(self, cache: SequenceCache, length: int) -> bool:
        """Whether the cache has room for so many tokens, or could be given it."""
        if length > cache.capacity:
            more = self._decoder.capacity_for(length) - cache.capacity
            if self._in_use + more > self._most:
                return False
            self._make_room(more)
            cache.reserve(cache.capacity + more)
            self._in_use += more
        return True

    def drop(self, cache: SequenceCache) -> None:
        self._in_use -= cache.capacity

    def keep(self, prefix: Prefix) -> None:
        """Its sequence has ended, and the next turn of a chat may come."""
        self._in_use -= prefix.cache.capacity
        self._in_idle += prefix.cache.capacity
        self._idle.append((prefix, time.monotonic() + _IDLE_SECONDS))
        if len(self._idle) > _MOST_IDLE:
            self._remove_idle(0)

    def expire(self, now: float) -> None:
        while self.next_expiry <= now:
            self._remove_idle(0)

    def _is_to_be_taken(self, donor: int, shared: int, capacity: int) -> bool:
        if donor >= len(self._idle):
            return False
        is_tight = self._in_use + self._in_idle + capacity > self._most
        return is_tight or shared + 1 >= _WORTH_TAKING * self._idle[donor][0].cache.length

    def _make_room(self, capacity: int) -> None:
        while self._in_use + self._in_idle + capacity > self._most:
            self._remove_idle(0)

    def _remove_idle(self, index: int) -> SequenceCache:
        cache = self._idle.pop(index)[0].cache
        self._in_idle -= cache.capacity
        return cache
