"""Convolution with few filters whose windows are long on the last axis, as on a waveform.

Gathering such windows would cost as much as multiplying them, and so few filters would leave a
panel half empty. Instead, each line of the input is copied once, with its padding, and windows are
read where they lie. A few neighbouring pixels count as one wide pixel, whose filters are shifted
copies of the real ones.
"""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    TILE_ROWS,
    RegisterTile,
    pack_panels,
    panel_width,
    row_tiles,
)
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.product import ceil_div
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, Reach, ResultArguments, Results
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32
from gerund.graph.traced import least, most
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

_SHORTEST_WINDOW = 16
# With more panels, the direct kernel's gathering is a small part of its work.
_MOST_PANELS = 4
# The input of one stretch of wide pixels should stay in L2.
_STRETCH_FLOATS = 16 * 1024
_LONGEST_STRETCH = 16 * TILE_ROWS


class LineAxis(Arguments):
    """The batch, or a spatial axis before the last."""

    pixels: Integer
    size: Integer
    stride: Integer
    pad: Integer
    taps: Integer
    dilation: Integer


class LineArguments(Arguments):
    image: Memory
    # [panel, line of a window, depth, column], and a bias for each column.
    weights: Memory
    bias: Memory
    results: ResultArguments
    axes: ListOf[LineAxis]
    # The lines of the input that one line of the output reads.
    lines: Integer
    # In elements: a line of the input, the padding before it, a wide pixel's window on it, and the
    # step from one wide pixel to the next.
    length: Integer
    pad: Integer
    depth: Integer
    step: Integer
    # In elements: a line of the output, a wide pixel and a real one.
    output_length: Integer
    columns: Integer
    filters: Integer
    # A line of the output is cut into stretches of so many wide pixels, which the tiles share.
    stretch: Integer
    stretches: Integer
    count: Integer
    per_tile: Integer


@dataclass(frozen=True)
class LineProduct:
    image: DType
    rank: int
    epilogue: Epilogue

    def emit(self, k: TileCode, a: LineArguments) -> None:
        width, results = panel_width(k.machine), Results(k, a.results, self.epilogue)
        axes, panels = a.axes.exactly(self.rank), a.columns.ceil_div(width)
        sums = k.thread_scratch(FLOAT32)
        copies = sums + a.stretch * panels * width
        for item in k.range(*k.part(a.count, a.per_tile)):
            line, first = item // a.stretches, item % a.stretches * a.stretch
            rows = a.stretch.at_most(a.output_length.ceil_div(a.columns) - first)
            span = (rows - 1) * a.step + a.depth
            for tap in k.range(a.lines):
                self._copy(k, a, axes, line, tap, first * a.step - a.pad, copies + tap * span, span)
            for panel in k.range(panels):
                for row, height in row_tiles(k, rows):
                    tile = RegisterTile(k, height)
                    tile.load(a.bias.of(FLOAT32) + panel * width, 0)
                    for tap in k.range(a.lines):
                        windows = [
                            copies + (tap * span + (row + i) * a.step) for i in range(height)
                        ]
                        weights = a.weights.of(FLOAT32) + (panel * a.lines + tap) * a.depth * width
                        tile.accumulate(windows, weights, a.depth)
                    tile.store(sums + (row * panels + panel) * width, panels * width)
            for row in k.range(rows):
                start = (first + row) * a.columns
                count = a.columns.at_most(a.output_length - start)
                run = a.filters if Reach.CHANNEL in self.epilogue.reaches else count
                for pixel in k.range(0, count, run):
                    for column, lanes in k.vectors(0, run):
                        total = sums.load(row * panels * width + pixel + column, k.lanes)
                        results.write(total, line * a.output_length + start + pixel, column, lanes)

    def _copy(
        self,
        k: TileCode,
        a: LineArguments,
        axes: list[LineAxis],
        line: Val,
        tap: Val,
        start: Val,
        target: Pointer,
        span: Val,
    ) -> None:
        """`span` elements from `start` on, of the line that this tap reads, padded with zeros."""
        offset, step, is_inside = start, a.length, k.index(0) == 0
        for axis in reversed(axes):
            (line, pixel), (tap, own) = divmod(line, axis.pixels), divmod(tap, axis.taps)
            at = pixel * axis.stride + own * axis.dilation - axis.pad
            is_inside &= (at >= 0) & (at < axis.size)
            offset, step = offset + at * step, step * axis.size
        begin = (-start).at_least(0).at_most(span)
        end = select(is_inside, (a.length - start).at_least(begin).at_most(span), begin)
        # Zeros may run on into what is written next.
        for i in k.range(0, begin, k.lanes):
            target.store(i, k.zeros())
        for i, lanes in k.vectors(begin, end):
            target.store(i, (a.image.of(self.image) + offset).load(i, lanes))
        for i in k.range(end, span, k.lanes):
            target.store(i, k.zeros())


def has_long_windows(filters: Filters, context: Context) -> bool:
    taps = filters.kernel[-1]
    return (
        filters.groups == filters.dilations[-1] == 1
        and taps >= max(_SHORTEST_WINDOW, filters.strides[-1])
        and filters.count <= _MOST_PANELS * panel_width(context.machine)
    )


class LongWindows:
    name = "long"

    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context
    ) -> None:
        self._filters, self._context, self._results = filters, context, epilogue.arguments()
        self._width = width = panel_width(context.machine)
        self._function = context.compile(LineProduct(image, filters.rank, epilogue))
        taps, stride = filters.kernel[-1], filters.strides[-1]

        def cost(pixels: int) -> float:
            return (taps + (pixels - 1) * stride) * ceil_div(pixels * filters.count, width) / pixels

        self._pixels = pixels = min(range(1, _MOST_PANELS * width // filters.count + 1), key=cost)
        self._depth = (taps + (pixels - 1) * stride) * filters.channels
        self._weights = filters.pack(context, ("long", pixels, stride, width), self._widened)
        bias = filters.pack_bias(context, filters.count)
        how = ("long bias", pixels, width, bias.tobytes())
        self._bias = context.pack(how, (), lambda: pack_panels(np.tile(bias[0, 0], pixels), width))

    def _widened(self, weights: Array) -> Array:
        filters, pixels = self._filters, self._pixels
        lines = weights.reshape(-1, filters.kernel[-1] * filters.channels, filters.count)
        wide = np.zeros((len(lines), self._depth, pixels, filters.count), FLOAT32)
        for pixel in range(pixels):
            start = pixel * filters.strides[-1] * filters.channels
            wide[:, start : start + lines.shape[1], pixel] = lines
        return pack_panels(wide.reshape(-1, pixels * filters.count), self._width)

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        filters, context = self._filters, self._context
        axes = [LineAxis(pixels=image[0], size=image[0], stride=1, pad=0, taps=1, dilation=1)]
        axes += (
            LineAxis(
                pixels=output[2 + axis],
                size=image[2 + axis],
                stride=filters.strides[axis],
                pad=window.begin[axis],
                taps=filters.kernel[axis],
                dilation=filters.dilations[axis],
            )
            for axis in range(filters.rank - 1)
        )
        lines, output_lines = math.prod(filters.kernel[:-1]), image[0] * math.prod(output[2:-1])
        step = self._pixels * filters.strides[-1] * filters.channels
        wide_pixels = ceil_div(output[-1], self._pixels)
        longest = min(max(_STRETCH_FLOATS // (lines * step), TILE_ROWS), _LONGEST_STRETCH)
        # Where lines are too few to go round the threads, shorter stretches have to do.
        wanted = least(ceil_div(context.threads, most(output_lines, 1)), wide_pixels // TILE_ROWS)
        stretch = most(ceil_div(wide_pixels, most(ceil_div(wide_pixels, longest), wanted, 1)), 1)
        stretches = ceil_div(wide_pixels, stretch)
        count = output_lines * stretches
        tiles, per_tile = context.split(count, stretch * self._weights.size // self._width)
        arguments = LineArguments(
            image=Ref.input(0),
            weights=Ref.packed(self._weights),
            bias=Ref.packed(self._bias),
            results=self._results,
            axes=axes,
            lines=lines,
            length=image[-1] * filters.channels,
            pad=window.begin[-1] * filters.channels,
            depth=self._depth,
            step=step,
            output_length=output[-1] * filters.count,
            columns=self._pixels * filters.count,
            filters=filters.count,
            stretch=stretch,
            stretches=stretches,
            count=count,
            per_tile=per_tile,
        )
        floats = stretch * self._bias.size + lines * (stretch * step + self._depth) + self._width
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=4 * floats)
