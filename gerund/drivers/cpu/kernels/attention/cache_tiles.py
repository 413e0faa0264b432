"""The code of attention over caches, for one token or for a prompt.

Keys and values are read where they lie, a block at a time, by all the tile's queries in turn.
Each query carries its largest score so far and rescales its sums when that grows. Blocks start at
fixed positions and no sum mixes queries, so a query's result has the same bits whatever else is in
the step, and however its prompt was cut into steps.
"""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, fma, lane_count, select, shuffle
from gerund.drivers.cpu.kernels.attention.cache_rows import (
    CacheArguments,
    CacheSpec,
    Token,
    TokenHeads,
    is_shared_step,
)
from gerund.drivers.cpu.kernels.matmul.microkernel import pinned
from gerund.drivers.cpu.kernels.softmax import exponentiate, keep_scores
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.row_operands import RowExpression, RowFunction, RowOperand
from gerund.drivers.cpu.tile import TileCode
from gerund.graph.dtypes import FLOAT32, INT32, INT64

# A block of values stays in the first-level cache while each query mixes it.
_BLOCK = 64
_MOST_SUMS = 8
# The queries of one token that share each load of a key or a value.
_MOST_QUERIES = 4
# How many positions ahead of a block's start the prefetches are.
_LEAD = 24
_LINE_BYTES = 64
# What a tile notes of each token: the addresses of its head's keys and values, the positions that
# it sees, and the number of its first head's row of scores.
_KEYS, _VALUES, _FIRST, _STOP, _SCORE_ROW, _WORDS = range(6)


class AttendArguments(Arguments):
    cache: CacheArguments
    query: TokenHeads
    output: TokenHeads
    # A tile is one of these blocks of tokens, for one head of the keys and values.
    token_blocks: Integer
    head_sink: Memory
    score_operands: ListOf[RowOperand]


def _whole_lines(floats: int) -> int:
    return -(-floats // 16) * 16


@dataclass(frozen=True)
class AttendCached:
    cache: CacheSpec
    # How many query heads share each head of the cache.
    group: int
    most_tokens: int
    scores: RowExpression
    masked: bool
    zero_nan_rows: bool
    has_head_sink: bool

    @property
    def query_floats(self) -> int:
        """The scratch memory of one query: itself, its sums, its scores, and three numbers."""
        return _whole_lines(self.cache.depth) + _whole_lines(self.cache.features) + _BLOCK + 16

    def emit(self, k: TileCode, a: AttendArguments) -> None:
        _Tile(self, k, a).write()


class _Query:
    """The scratch memory of one head of one token."""

    def __init__(self, spec: AttendCached, k: TileCode, number: Val) -> None:
        self.features = k.thread_scratch(FLOAT32) + number * spec.query_floats
        self.sums = self.features + _whole_lines(spec.cache.depth)
        self.scores = self.sums + _whole_lines(spec.cache.features)
        self.largest = self.scores + _BLOCK
        self.total, self.shrink = self.largest + 1, self.largest + 2


class _Fetcher:
    """Prefetches keys and values side by side, at the even pace at which a block uses them up."""

    def __init__(
        self, k: TileCode, spec: CacheSpec, keys: Pointer, values: Pointer, begin: Val, end: Val
    ) -> None:
        self._k, self._starts, self._end = k, (keys, values), end
        self._row = min(spec.depth, spec.features)
        self._line = _LINE_BYTES // spec.dtype.itemsize
        # In elements from the start of the head.
        self._done, self._limit = k.variable(begin * self._row), k.variable(0)

    def reach(self, block: Val) -> None:
        """Catch up with the lead over this block, and allow for moving on by one."""
        k = self._k
        self._limit.value = (block + _LEAD).at_most(self._end) * self._row
        with k.loop(lambda: self._done.value < self._limit.value):
            self.advance(self._line)
        self._limit.value = (block + _LEAD + _BLOCK).at_most(self._end) * self._row

    def advance(self, elements: int) -> None:
        offsets = range(0, elements, self._line)
        with self._k.when(self._done.value < self._limit.value):
            for offset in offsets:
                for start in self._starts:
                    start.prefetch(self._done.value + offset, locality=2)
            self._done.value += len(offsets) * self._line


class _Tile:
    def __init__(self, spec: AttendCached, k: TileCode, a: AttendArguments) -> None:
        self._spec, self._k, self._a = spec, k, a
        self._head, block = divmod(k.tile, a.token_blocks)
        self._first = block * a.cache.per_tile
        self._count = (a.cache.tokens - self._first).at_most(a.cache.per_tile)
        self._notes = k.stack(INT64, spec.most_tokens * _WORDS)
        self._is_shared = is_shared_step(a.cache)
        self._scores_at = spec.scores.emit(k, a.score_operands)
        # In a shared step the model made each mask for a lone token: one column, which it may see.
        self._unmasked_at = spec.scores.first_column().emit(k, a.score_operands)

    def write(self) -> None:
        k, count = self._k, self._count
        for number in k.range(count):
            self._begin(number)
        start = k.variable(0)
        with k.loop(lambda: start.value < count):
            keys, stop = self._note(start.value, _KEYS), k.variable(start.value + 1)
            with k.loop(
                lambda: (
                    (stop.value < count)
                    & (self._note(stop.value.at_most(count - 1), _KEYS) == keys)
                )
            ):
                stop.value += 1
            self._attend(start.value, stop.value)
            start.value = stop.value
        for number in k.range(count):
            self._finish(number)

    def _note(self, token: Val, word: int) -> Val:
        return self._notes[token * _WORDS + word]

    def _query(self, token: Val, member: Val) -> _Query:
        return _Query(self._spec, self._k, token * self._spec.group + member)

    def _begin(self, number: Val) -> None:
        spec, k, a = self._spec, self._k, self._a
        token, first_head = Token(k, spec.cache, a.cache, self._first + number), self._first_head()
        heads = spec.cache.shared_heads * spec.group
        notes = (
            token.keys(self._head).address,
            token.values(self._head).address,
            *token.visible_keys(),
            (token.row * heads + first_head) * a.cache.length + token.offset,
        )
        for word, note in enumerate(notes):
            self._notes[number * _WORDS + word] = note
        is_smooth = bool(spec.cache.grouped and spec.cache.grouped.smooth)
        for member in k.range(spec.group):
            query = self._query(number, member)
            token.rotate(k, token.within(a.query, first_head + member), query.features)
            for i in range(0, spec.cache.features, k.lanes):
                query.sums.store(i, k.zeros())
            query.largest[0], query.total[0] = (0, 1) if is_smooth else (-math.inf, 0)
            if spec.has_head_sink:
                query.largest[0] = a.head_sink.of(spec.cache.dtype)[first_head + member]

    def _first_head(self) -> Val:
        return self._head * self._spec.group

    def _attend(self, start: Val, stop: Val) -> None:
        """These tokens have one cache, and come in the order of their positions."""
        spec, k = self._spec, self._k
        keys, values = (
            Pointer.at(self._note(start, w), spec.cache.dtype) for w in (_KEYS, _VALUES)
        )
        begin, end = self._note(start, _FIRST) & -_BLOCK, self._note(stop - 1, _STOP)
        fetcher = _Fetcher(k, spec.cache, keys, values, begin, end)
        height = max(h for h in range(1, _MOST_QUERIES + 1) if spec.group % h == 0)
        for block in k.range(begin, end, _BLOCK):
            fetcher.reach(block)
            for token in k.range(start, stop):
                low = (self._note(token, _FIRST) - block).at_least(0)
                high = (self._note(token, _STOP) - block).at_most(_BLOCK)
                with k.when(low < high):
                    for first in k.range(0, spec.group, height):
                        queries = [self._query(token, first + i) for i in range(height)]
                        self._score(queries, keys + block * spec.cache.depth, high, fetcher)
                        for member in k.range(first, first + height):
                            row = self._note(token, _SCORE_ROW) + member * self._a.cache.length
                            self._weigh(self._query(token, member), row, block, low, high)
                        self._mix(queries, values + block * spec.cache.features, low, high, fetcher)

    def _pieces(self, size: int) -> list[tuple[int, Lanes]]:
        k = self._k
        return [
            (i, k.lanes if i + k.lanes <= size else k.first(size - i))
            for i in range(0, size, k.lanes)
        ]

    def _score(self, queries: list[_Query], keys: Pointer, count: Val, fetcher: _Fetcher) -> None:
        """Store each query's products with the keys, filled up to a whole vector."""
        k, depth = self._k, self._spec.cache.depth
        together = min(k.lanes, self._across(len(queries)))
        for first in k.range(0, count, k.lanes):
            dots: list[list[Val]] = [[] for _ in queries]
            for lane in range(0, k.lanes, together):
                fetcher.advance(together * depth // 2)
                numbers = [(first + lane + i).at_most(count - 1) for i in range(together)]
                rows = [keys + number * depth for number in numbers]
                sums = [[k.zeros()] * together for _ in queries]
                for i, lanes in self._pieces(depth):
                    pieces = [query.features.load(i, lanes) for query in queries]
                    for column, row in enumerate(rows):
                        key = row.load(i, lanes)
                        for own, piece in zip(sums, pieces, strict=True):
                            own[column] = pinned(fma(piece, key, own[column]))
                for found, own in zip(dots, sums, strict=True):
                    found.append(_fold(own, 1))
            for query, found in zip(queries, dots, strict=True):
                query.scores.store(first, _fold(found, together))

    def _across(self, queries: int) -> int:
        """How many sums of each query fit in registers: a power of two."""
        room = min(_MOST_SUMS, (self._k.machine.registers - 1) // queries - 1)
        return 1 << room.bit_length() - 1

    def _weigh(self, query: _Query, row: Val, block: Val, low: Val, high: Val) -> None:
        """Turn a block's scores into weights, and note the factor by which earlier sums shrink."""
        spec, k = self._spec, self._k
        largest = k.variable(k.constant(0, FLOAT32))

        def finish_scores(finish: RowFunction) -> None:
            def score(i: Val, lanes: Lanes) -> Val:
                value = finish(block + i, lanes, query.scores.load(i, lane_count(lanes)))
                # NaN and +inf show in the sum of the weights.
                if not spec.masked:
                    k.note(value, lanes)
                if spec.cache.grouped and spec.cache.grouped.window:
                    is_inside = k.vector(range(value.lanes)) >= (low - i).to(INT32)
                    return select(is_inside, value, -math.inf)
                return value

            largest.value = keep_scores(k, query.scores, high, score)

        if spec.scores.operands:
            with k.when(self._is_shared):
                finish_scores(self._unmasked_at(row))
            with k.otherwise():
                finish_scores(self._scores_at(row))
        else:
            finish_scores(self._scores_at(row))
        before = query.largest[0]
        query.largest[0] = peak = before.at_least(largest.value)
        # While every key so far is masked, all weights are 0.
        peak = select(peak == -math.inf, 0, peak)
        query.shrink[0] = shrink = maths.exp_nonpositive(before - peak)
        query.total[0] = fma(query.total[0], shrink, exponentiate(k, query.scores, high, peak))

    def _mix(
        self, queries: list[_Query], values: Pointer, low: Val, high: Val, fetcher: _Fetcher
    ) -> None:
        k, features = self._k, self._spec.cache.features
        pieces, together = self._pieces(features), self._across(len(queries))
        for first in range(0, len(pieces), together):
            some = pieces[first : first + together]
            sums = [
                [k.variable(query.sums.load(i, k.lanes) * query.shrink[0]) for query in queries]
                for i, _ in some
            ]
            for key in k.range(low, high):
                fetcher.advance(len(some) * k.lanes // 2)
                weights = [query.scores[key] for query in queries]
                for (i, lanes), totals in zip(some, sums, strict=True):
                    value = (values + key * features).load(i, lanes)
                    for weight, total in zip(weights, totals, strict=True):
                        total.value = fma(weight, value, total.value)
            for (i, _), totals in zip(some, sums, strict=True):
                for query, total in zip(queries, totals, strict=True):
                    query.sums.store(i, total.value)

    def _finish(self, number: Val) -> None:
        spec, k, a = self._spec, self._k, self._a
        token = Token(k, spec.cache, a.cache, self._first + number)
        for member in k.range(spec.group):
            query = self._query(number, member)
            target, total = token.within(a.output, self._first_head() + member), query.total[0]
            k.note(total)
            for i, lanes in self._pieces(spec.cache.features):
                mixed = query.sums.load(i, k.lanes) * (1 / total)
                if spec.zero_nan_rows:
                    # The model provides for a row that is all masked: zeros, and no alarm.
                    mixed = select(total > 0, mixed, 0)
                k.store_noted(target, i, mixed, lanes)


def _fold(vectors: list[Val], done: int) -> Val:
    """Rounds that lead to the sum of the lanes of vector n in lane n. Each halves the vectors.

    Every one of these already stands for `done` of those at the start.
    """
    lanes = vectors[0].lanes
    while len(vectors) > 1:
        if done < 4:
            # Neighbours are added within each four lanes, where shuffles are cheapest.
            own = [lane // 4 * 4 + lane % 2 * 2 + lanes * bool(lane & 2) for lane in range(lanes)]
            partner = [index + 1 for index in own]
        else:
            own = [lane + lanes * bool(lane & done) for lane in range(lanes)]
            partner = [index ^ done for index in own]
        vectors = [
            shuffle(a, own, b) + shuffle(a, partner, b)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        done *= 2
    return vectors[0]
