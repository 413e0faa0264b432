"""Convolutions and products as rows of windows times panels of weights."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.integer_dots import WORD_DOT, Dot, byte_dot
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.gather import (
    CHUNK,
    Gather,
    ImageArguments,
    image_arguments,
    shift_between,
)
from gerund.drivers.cpu.kernels.quantized.panels import (
    Panel,
    Rows,
    Schedule,
    fitting_width,
    multiply,
    schedule,
)
from gerund.drivers.cpu.kernels.quantized.results import (
    ResultArguments,
    Results,
    channel_runs,
    result_arguments,
)
from gerund.drivers.cpu.kernels.quantized.tiling import Tiling, plan_tiles
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# The most filters whose results are written together: a cache line of bytes.
_STRIP = 64
_TILES_PER_BLOCK = 10
# A block of rows stays within a part of the second-level cache.
_BLOCK_BYTES = 240 << 10
# If rewriting makes so many times the steps, int16 is faster than bytes.
_MOST_REWRITTEN = 1.35
_SAMPLED_FILTERS = 64


class DirectArguments(Arguments):
    image: ImageArguments
    tiling: Tiling
    # Of one group.
    channels: Integer
    filters: Integer
    words: Memory
    places: Memory
    panels: Memory
    bias: Memory
    results: ResultArguments


@dataclass(frozen=True)
class MultiplyWindows:
    dot: Dot
    source: DType
    rounds: bool
    width: int

    def emit(self, k: TileCode, a: DirectArguments) -> None:
        width, breadth, tallest = self.width, _strip_breadth(self.width), self.dot.tallest
        group, first, count = a.tiling.block(k)
        sums = k.thread_scratch(INT32)
        staged = (sums + _TILES_PER_BLOCK * tallest * _STRIP).view(self.dot.left)
        rows = Rows(staged, a.image.down.kernel * a.image.across.kernel * a.channels)
        with k.when(a.tiling.is_new_block(k)):
            gather = Gather(k, a.image, self.source, group * a.channels, a.channels)
            gather.rows(staged, first, count)
        results = Results(k, a.results, self.source, self.rounds)
        for strip in a.tiling.own_strips(k):
            columns = (a.filters - strip * breadth).at_most(breadth)
            start = group * a.filters + strip * breadth
            for column in k.range(0, columns, width):
                number = group * a.filters.ceil_div(width) + (strip * breadth + column) // width
                first_word, first_step, plain, steps = (
                    a.panels.of(INT32)[4 * number + i].to(np.int64) for i in range(4)
                )
                places = a.places.of(INT32) + first_step if self.dot.may_saturate else None
                bias = a.bias.of(INT32) + number * width
                panel = Panel(width, a.words.of(INT32) + first_word, plain, steps, places, bias)
                multiply(
                    k, self.dot, (tallest, 2, 1), count, rows, panel, Rows(sums + column, _STRIP)
                )
            for adds in results.variants():
                for run, lanes in channel_runs(k, start, start + columns):
                    write, column = results.writer(run, lanes, adds), run[0] - start
                    for row in k.range(count):
                        line = sums + row * _STRIP + column
                        results.prefetch(first + row, run[0] + _STRIP, adds)
                        totals = [line.load(i * lanes, lanes).to(FLOAT32) for i in range(len(run))]
                        write(totals, first + row)


def _strip_breadth(width: int) -> int:
    return _STRIP // width * width


class Direct:
    def __init__(self, filters: Filters, context: Context) -> None:
        self._filters, self._context = filters, context
        form, lanes = filters.form, context.machine.lanes
        self._width = width = fitting_width(context.machine, filters.count)
        self._dot = dot = _choose_dot(filters, context, width)
        self.name = f"{8 * dot.left.itemsize}-bit"
        zero = form.source.zero + shift_between(form.source.dtype, dot.left)

        @cache
        def arranged() -> tuple[Array, ...]:
            weights = filters.centred()
            *parts, corrections = _schedule(weights, filters.groups, dot, width, lanes)
            bias = corrections.astype(INT32).reshape(filters.groups, -1)
            own = filters.bias(zero, weights.sum(1, INT32))
            bias[:, : filters.count] += own.reshape(filters.groups, -1)
            return *parts, bias

        self._words, self._places, self._panels, self._bias = (
            filters.pack(context, ("panels", dot, width, i), lambda: arranged()[i])  # noqa: B023
            for i in range(4)
        )
        self._results = result_arguments(filters.pack_scaling(context), form.result, form.residual)
        self._function = context.compile(
            MultiplyWindows(dot, form.source.dtype, form.result is not None, width)
        )

    def launch(self, image: Sizes, window: Window) -> CpuLaunch:
        filters, tallest = self._filters, self._dot.tallest
        row_bytes = filters.depth * self._dot.left.itemsize
        block = min(max(_BLOCK_BYTES // (row_bytes * tallest), 1), _TILES_PER_BLOCK) * tallest
        rows = image[0] * math.prod(window.output)
        strips = -(-filters.count // _strip_breadth(self._width))
        cost = filters.depth * filters.total
        tiles, tiling = plan_tiles(
            self._context, filters.groups, rows, block, tallest, strips, cost
        )
        arguments = DirectArguments(
            image=image_arguments(filters, image, window),
            tiling=tiling,
            channels=filters.channels,
            filters=filters.count,
            words=Ref.packed(self._words),
            places=Ref.packed(self._places),
            panels=Ref.packed(self._panels),
            bias=Ref.packed(self._bias),
            results=self._results,
        )
        sums_bytes = _TILES_PER_BLOCK * tallest * _STRIP * INT32.itemsize
        thread_bytes = sums_bytes + block * row_bytes + 2 * CHUNK
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def _schedule(weights: Array, groups: int, dot: Dot, width: int, lanes: int) -> Schedule:
    """With each group's filters filled up to whole panels."""
    grouped = weights.reshape(groups, -1, weights.shape[1])
    if missing := -grouped.shape[1] % width:
        grouped = np.pad(grouped, ((0, 0), (0, missing), (0, 0)))
    return schedule(grouped.reshape(-1, weights.shape[1]), dot, width, lanes)


def _choose_dot(filters: Filters, context: Context, width: int) -> Dot:
    dot, lanes = byte_dot(context.machine), context.machine.lanes
    if dot is None:
        return WORD_DOT

    def suits_bytes() -> Array:
        if not filters.fit_int8:
            return np.array([False])
        sample = _schedule(filters.centred(slice(_SAMPLED_FILTERS)), 1, dot, width, lanes)
        least = len(sample.panels) * (sample.places.max() // 4 + 1)
        return np.array([len(sample.places) <= _MOST_REWRITTEN * least])

    return dot if filters.pack(context, ("suits", dot, width), suits_bytes)[0] else WORD_DOT
