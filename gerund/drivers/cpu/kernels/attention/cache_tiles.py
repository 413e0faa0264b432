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
from gerund.drivers.cpu.kernels.softmax import exponentiate, keep_scores
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.row_operands import RowExpression, RowFunction, RowOperand
from gerund.drivers.cpu.tile import TileCode
from gerund.graph.dtypes import FLOAT32, INT32, INT64

# A block of values stays in the first-level cache while each query mixes it.
_BLOCK = 64
_MOST_SUMS = 8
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
        """The scratch memory of one query: itself, its sums, its scores, and two numbers."""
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
        self.total = self.largest + 1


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
        end = self._note(stop - 1, _STOP)
        for block in k.range(self._note(start, _FIRST) & -_BLOCK, end, _BLOCK):
            for first in k.range(block, (block + _BLOCK).at_most(end), k.lanes):
                positions = [(first + lane).at_most(end - 1) for lane in range(k.lanes)]
                rows = [keys + position * spec.cache.depth for position in positions]
                self._prefetch(values + first * spec.cache.features, k.lanes * spec.cache.features)
                for number in k.range(start * spec.group, stop * spec.group):
                    query = _Query(spec, k, number)
                    query.scores.store(first - block, self._dots(query.features, rows))
            for token in k.range(start, stop):
                low = (self._note(token, _FIRST) - block).at_least(0)
                high = (self._note(token, _STOP) - block).at_most(_BLOCK)
                with k.when(low < high):
                    for member in k.range(spec.group):
                        query = self._query(token, member)
                        row = self._note(token, _SCORE_ROW) + member * self._a.cache.length
                        shrink = self._weigh(query, row, block, low, high)
                        next_keys = keys + (block + _BLOCK) * spec.cache.depth
                        rows_of = values + block * spec.cache.features
                        is_first = (token == start) & (member == 0)
                        with k.when(is_first):
                            self._mix(query, shrink, rows_of, low, high, next_keys)
                        with k.otherwise():
                            self._mix(query, shrink, rows_of, low, high)

    def _prefetch(self, start: Pointer, elements: int) -> None:
        for i in range(0, elements, _LINE_BYTES // start.dtype.itemsize):
            start.prefetch(i)

    def _pieces(self, size: int) -> list[tuple[int, Lanes]]:
        k = self._k
        return [
            (i, k.lanes if i + k.lanes <= size else k.first(size - i))
            for i in range(0, size, k.lanes)
        ]

    def _dots(self, query: Pointer, keys: list[Pointer]) -> Val:
        """The query's product with each key, one in each lane."""
        sums = [self._k.zeros()] * len(keys)
        for i, lanes in self._pieces(self._spec.cache.depth):
            piece = query.load(i, lanes)
            sums = [fma(piece, key.load(i, lanes), s) for key, s in zip(keys, sums, strict=True)]
        return _sum_each(sums)

    def _weigh(self, query: _Query, row: Val, block: Val, low: Val, high: Val) -> Val:
        """Turn a block's scores into weights. Returns the factor by which earlier sums shrink."""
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
        shrink = maths.exp_nonpositive(before - peak)
        query.total[0] = fma(query.total[0], shrink, exponentiate(k, query.scores, high, peak))
        return shrink

    def _mix(
        self,
        query: _Query,
        shrink: Val,
        values: Pointer,
        low: Val,
        high: Val,
        next_keys: Pointer | None = None,
    ) -> None:
        k, cache = self._k, self._spec.cache
        pieces = self._pieces(cache.features)
        for first in range(0, len(pieces), _MOST_SUMS):
            some = pieces[first : first + _MOST_SUMS]
            sums = [k.variable(query.sums.load(i, k.lanes) * shrink) for i, _ in some]
            for key in k.range(low, high):
                if next_keys and not first:
                    self._prefetch(next_keys + key * cache.depth, cache.depth)
                weight, row = query.scores[key], values + key * cache.features
                for (i, lanes), total in zip(some, sums, strict=True):
                    total.value = fma(weight, row.load(i, lanes), total.value)
            for (i, _), total in zip(some, sums, strict=True):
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


def _sum_each(vectors: list[Val]) -> Val:
    """The sum of the lanes of vector n, in lane n. Each round halves the number of vectors."""
    lanes, bit = len(vectors), 1
    while len(vectors) > 1:
        # Where the lane's number has this bit, the second vector of a pair goes on.
        own = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        partner = [index ^ bit for index in own]
        vectors = [
            shuffle(a, own, b) + shuffle(a, partner, b)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        bit *= 2
    return vectors[0]
