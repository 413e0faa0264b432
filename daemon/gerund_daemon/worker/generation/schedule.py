"""Which sequences run, and which of their tokens the next step takes."""

from collections import deque
from typing import NamedTuple

from gerund.runtime.decoding import SequenceCache
from gerund_daemon.worker.generation.cache_pool import CachePool, Prefix
from gerund_daemon.worker.generation.requests import Request, TokenSequence

# The prompt tokens of one step: while others wait for their next token, and while none does.
_BESIDE_OTHERS, _ALONE = 64, 256
# For so few tokens, logits that nobody needs cost less than a run of their own.
_FEW_TOKENS = 12
# A sequence starts only when it has room for this many more tokens, or for all that it wants.
_ROOM_AHEAD = 64


class Piece(NamedTuple):
    """A sequence's next tokens."""

    sequence: TokenSequence
    length: int


class Schedule:
    """First come, first served. When caches run out, the youngest sequence waits and is reread."""

    def __init__(self, pool: CachePool, most_running: int) -> None:
        self.waiting: deque[TokenSequence] = deque()
        self.running: list[TokenSequence] = []
        self._pool, self._most_running = pool, most_running
        self._is_turn_of_oldest = False

    def start_next(self, *, reuse: bool) -> TokenSequence | None:
        """The first waiting sequence, if it can run now. `reuse` lets it skip a cached prefix."""
        if not self.waiting or len(self.running) >= self._most_running:
            return None
        sequence = self.waiting[0]
        length = min(len(sequence.tokens) + _ROOM_AHEAD, sequence.request.most_tokens - 1)
        donors = (Prefix(s.tokens, s.cache) for s in self.running if not s.request.tripped)
        cache = self._pool.take(sequence.tokens, length, donors if reuse else None)
        if cache is None:
            return None
        sequence.cache = cache
        self.running.append(self.waiting.popleft())
        return sequence

    def make_room(self) -> None:
        """Grow the caches that are full. The oldest sequence always fits, so all get done."""
        for full in [s for s in self.running if len(s.tokens) > s.cache.capacity]:
            while full in self.running and not self._pool.grow(full.cache, len(full.tokens)):
                self.waiting.appendleft(youngest := self.running[-1])
                self._pool.drop(self._take_cache(youngest))

    def next_pieces(self) -> tuple[list[Piece], list[Piece]]:
        """The pieces that end their sequence's tokens and so need logits, and those that do not."""
        ends = [Piece(s, s.unread) for s in self.running if s.unread <= _FEW_TOKENS]
        reading = [s for s in self.running if s.unread > _FEW_TOKENS]
        # Short prompts go first, but only in every other step, so that a long one gets its turn.
        self._is_turn_of_oldest = not self._is_turn_of_oldest
        if not self._is_turn_of_oldest:
            reading.sort(key=lambda sequence: sequence.unread)
        middles, left = [], _BESIDE_OTHERS if ends else _ALONE
        for sequence in reading:
            if count := min(left, sequence.unread - 1):
                middles.append(Piece(sequence, count))
                left -= count
        return ends, middles

    def finish(self, sequence: TokenSequence) -> None:
        cache = self._take_cache(sequence)
        # With such a prefix, a later request would have the overflow and no report of it.
        if sequence.request.tripped:
            self._pool.drop(cache)
        else:
            self._pool.keep(Prefix(sequence.tokens, cache))

    def remove(self, request: Request) -> None:
        self.waiting = deque(s for s in self.waiting if s.request is not request)
        for sequence in [s for s in self.running if s.request is request]:
            self._pool.drop(self._take_cache(sequence))

    def _take_cache(self, sequence: TokenSequence) -> SequenceCache:
        self.running.remove(sequence)
        cache = sequence.cache
        del sequence.cache
        return cache
