"""The code of attention. A thread holds the scores of a few queries at a time, never all."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, fma, lane_count, select, transpose
from gerund.drivers.cpu.kernels.matmul.microkernel import RegisterTile, narrow_width, row_tiles
from gerund.drivers.cpu.kernels.matmul.staging import fill_panel, fill_panel_transposed
from gerund.drivers.cpu.kernels.softmax import exponentiate, keep_scores
from gerund.drivers.cpu.parts.row_operands import RowExpression, RowFunction, RowOperand
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32

_LINE_FLOATS = 16


class HeadsArguments(Arguments):
    """Where the heads of the output or of an operand lie. Strides are in elements."""

    start: Memory
    batch_stride: Integer
    head_stride: Integer
    # How many neighbouring heads of the output share one head of this tensor.
    group: Integer
    # Of the axis of a head's matrix that does not lie innermost.
    stride: Integer


class AttentionAreas(Arguments):
    """Where each area starts in a thread's scratch memory, in floats."""

    keys: Integer
    values: Integer
    queries: Integer
    scores: Integer
    results: Integer
    factors: Integer


class AttentionArguments(Arguments):
    output: HeadsArguments
    query: HeadsArguments
    key: HeadsArguments
    value: HeadsArguments
    heads: Integer
    queries: Integer
    keys: Integer
    # The features of a query or a key, and those of a value.
    depth: Integer
    features: Integer
    # A tile is one of a head's `blocks` of queries, which it takes a `strip` at a time.
    blocks: Integer
    block_rows: Integer
    strip: Integer
    score_stride: Integer
    areas: AttentionAreas
    score_operands: ListOf[RowOperand]


class _Matrix(NamedTuple):
    """One head of an operand. `stride` is that of the axis which does not lie innermost."""

    start: Pointer
    stride: Val


class _Head:
    """What a tile covers: some queries of one head."""

    def __init__(self, k: TileCode, a: AttentionArguments, dtypes: tuple[DType, ...]) -> None:
        self.queries, self.keys, self.depth, self.features = a.queries, a.keys, a.depth, a.features
        self.index, block = divmod(k.tile, a.blocks)
        batch, head = divmod(self.index, a.heads)
        self.first = block * a.block_rows
        self.last = (self.first + a.block_rows).at_most(a.queries)
        tensors = (a.output, a.query, a.key, a.value)
        self._head_strides = [tensor.head_stride for tensor in tensors]
        self.output, self.query, self.key, self.value = (
            _Matrix(
                t.start.of(dtype) + (batch * t.batch_stride + head // t.group * t.head_stride),
                t.stride,
            )
            for t, dtype in zip(tensors, dtypes, strict=True)
        )

    def fetch_next(self, k: TileCode, position: Val) -> None:
        """Prefetch a position of the next head: rows so far apart look random to the hardware."""
        matrices = (self.output, self.query, self.key, self.value)
        for i in k.range(0, self.depth, _LINE_FLOATS):
            for (start, stride), head_stride in zip(matrices, self._head_strides, strict=True):
                start.prefetch(head_stride + position * stride + i, locality=2)


@dataclass(frozen=True)
class _AttentionSpec:
    # Of the output, the query, the key and the value.
    dtypes: tuple[DType, ...]
    scores: RowExpression
    # Whether a key's features lie innermost, rather than the keys' positions.
    keys_are_rows: bool
    masked: bool
    zero_nan_rows: bool

    def _keep_scores(self, k: TileCode, row: Pointer, count: Val, finish: RowFunction) -> Val:
        def score(i: Val, lanes: Lanes) -> Val:
            value = finish(i, lanes, row.load(i, lane_count(lanes)))
            # NaN and +inf show in the sum of the weights.
            if not self.masked:
                k.note(value, lanes)
            return value

        return keep_scores(k, row, count, score)

    def _weigh(self, k: TileCode, row: Pointer, count: Val, largest: Val) -> Val:
        """Turn scores into weights, and return the factor that makes those add up to one."""
        if self.zero_nan_rows:
            # The model provides for a row that is all masked, so that gets zeros and no alarm.
            largest = select(largest == -math.inf, 0, largest)
        total = exponentiate(k, row, count, largest)
        k.note(total)
        if not self.zero_nan_rows:
            return 1 / total
        with k.when(total.is_nan(), likely=False):
            for i in k.range(0, count, k.lanes):
                row.store(i, k.zeros())
        return select(total > 0, 1 / total, 1)


@dataclass(frozen=True)
class AttendMany(_AttentionSpec):
    """Packs the head's keys and values, then takes its queries a strip at a time."""

    def emit(self, k: TileCode, a: AttentionArguments) -> None:
        head = _Head(k, a, self.dtypes)
        scores_at = self.scores.emit(k, a.score_operands)
        scratch, areas = k.thread_scratch(FLOAT32), a.areas
        keys, values, queries = (
            scratch + areas.keys,
            scratch + areas.values,
            scratch + areas.queries,
        )
        scores, results = scratch + areas.scores, scratch + areas.results
        factors = scratch + areas.factors
        width, stride = narrow_width(k.machine), a.score_stride
        result_stride = head.features.ceil_div(width) * width
        with k.when((k.previous_tile < 0) | (k.previous_tile // a.blocks != head.index)):
            self._pack(k, head, keys, values)

        for first in k.range(head.first, head.last, a.strip):
            rows = (head.last - first).at_most(a.strip)
            for row in k.range(rows):
                source = head.query.start + (first + row) * head.query.stride
                for i, lanes in k.vectors(0, head.depth):
                    queries.store(row * head.depth + i, source.load(i, lanes))
            # One loop makes both products, so that their code is compiled once.
            for turn in k.range(2):
                is_first = turn == 0
                _multiply(
                    k,
                    left=queries.where(is_first, scores),
                    left_stride=select(is_first, head.depth, stride),
                    rows=rows,
                    panels=keys.where(is_first, values),
                    depth=select(is_first, head.depth, head.keys),
                    columns=select(is_first, head.keys, head.features),
                    target=scores.where(is_first, results),
                    target_stride=select(is_first, stride, result_stride),
                )
                with k.when(is_first):
                    for row in k.range(rows):
                        finish = scores_at(head.index * head.queries + first + row)
                        factors[row] = self._keep_scores(
                            k, scores + row * stride, head.keys, finish
                        )
                    for row in k.range(rows):
                        head.fetch_next(k, first + row)
                        factors[row] = self._weigh(
                            k, scores + row * stride, head.keys, factors[row]
                        )
            for row in k.range(rows):
                target = head.output.start + (first + row) * head.output.stride
                for i, lanes in k.vectors(0, head.features):
                    mixed = results.load(row * result_stride + i, k.lanes) * factors[row]
                    k.store_noted(target, i, mixed, lanes)

    def _pack(self, k: TileCode, head: _Head, keys: Pointer, values: Pointer) -> None:
        width, (source, stride) = narrow_width(k.machine), head.key
        for first in k.range(0, head.keys, width):
            panel, left = keys + first * head.depth, head.keys - first
            if self.keys_are_rows:
                fill_panel_transposed(
                    k, panel, source + first * stride, stride, head.depth, left, width
                )
            else:
                fill_panel(k, panel, source + first, stride, head.depth, left, width)
        source, stride = head.value
        for first in k.range(0, head.features, width):
            panel = values + first * head.keys
            fill_panel(k, panel, source + first, stride, head.keys, head.features - first, width)


def _multiply(
    k: TileCode,
    left: Pointer,
    left_stride: Val,
    rows: Val,
    panels: Pointer,
    depth: Val,
    columns: Val,
    target: Pointer,
    target_stride: Val,
) -> None:
    width = narrow_width(k.machine)
    for column in k.range(0, columns, width):
        for row, height in row_tiles(k, rows):
            starts = [left + (row + offset) * left_stride for offset in range(height)]
            tile = RegisterTile(k, height, width // k.lanes)
            tile.accumulate(starts, panels + column * depth, depth)
            tile.store(target + (row * target_stride + column), target_stride)


@dataclass(frozen=True)
class AttendFew(_AttentionSpec):
    """Reads keys and values where they lie, since too few queries would repay packing them."""

    def emit(self, k: TileCode, a: AttentionArguments) -> None:
        head = _Head(k, a, self.dtypes)
        scores_at = self.scores.emit(k, a.score_operands)
        scores = k.thread_scratch(FLOAT32) + a.areas.scores
        for row in k.range(head.first, head.last):
            query = head.query.start + row * head.query.stride
            if self.keys_are_rows:
                _dot_with_rows(k, query, head.key, head.keys, head.depth, scores)
            else:
                _combine_rows(k, query, head.key, head.depth, head.keys, scores.store)
            finish = scores_at(head.index * head.queries + row)
            largest = self._keep_scores(k, scores, head.keys, finish)
            factor = self._weigh(k, scores, head.keys, largest)
            self._mix(k, head, scores, factor, head.output.start + row * head.output.stride)

    def _mix(self, k: TileCode, head: _Head, weights: Pointer, factor: Val, y: Pointer) -> None:
        def store(i: Val, total: Val, lanes: Lanes) -> None:
            k.store_noted(y, i, total * factor, lanes)

        _combine_rows(k, weights, head.value, head.keys, head.features, store)


def _dot_with_rows(
    k: TileCode, vector: Pointer, matrix: _Matrix, rows: Val, length: Val, target: Pointer
) -> None:
    """The target is filled up to whole vectors."""
    sums = k.stack(FLOAT32, k.lanes * k.lanes)
    for first in k.range(0, rows, k.lanes):
        for lane in k.range(k.lanes):
            row = matrix.start + (first + lane).at_most(rows - 1) * matrix.stride
            total = k.variable(k.zeros())
            for i, lanes in k.vectors(0, length, unroll=4):
                total.value = fma(vector.load(i, lanes), row.load(i, lanes), total.value)
            sums.store(lane * k.lanes, total.value)
        first_part, *parts = transpose([sums.load(i * k.lanes, k.lanes) for i in range(k.lanes)])
        target.store(first, sum(parts, first_part))


def _combine_rows(
    k: TileCode,
    weights: Pointer,
    matrix: _Matrix,
    rows: Val,
    length: Val,
    store: Callable[[Val, Val, Lanes], None],
) -> None:
    """The weighted sum of a matrix's rows, eight vectors of columns at a time if it has as many."""
    span = 8 * k.lanes
    whole = length // span * span
    for first in k.range(0, whole, span):
        tile = RegisterTile(k, 1, 8)
        for row in k.range(rows):
            start = matrix.start + (row * matrix.stride + first)
            pieces = [start.load(i, k.lanes) for i in range(0, span, k.lanes)]
            tile.update((weights + row).__getitem__, pieces)
        for _, column, total in tile.cells():
            store(first + column, total, k.lanes)
    for i, lanes in k.vectors(whole, length):
        partial = k.variable(k.zeros())
        for row in k.range(rows):
            piece = matrix.start.load(row * matrix.stride + i, lanes)
            partial.value = fma(weights[row], piece, partial.value)
        store(i, partial.value, lanes)
