"""Depthwise convolutions of bytes. They sum in float32, which holds such sums exactly.

A few channels at a time, each line of the image becomes floats once, padded and less its zero
point. A ring holds the lines that one line of the output reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.matmul.microkernel import pinned
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.gather import ImageArguments, image_arguments
from gerund.drivers.cpu.kernels.quantized.results import (
    ResultArguments,
    Results,
    channel_runs,
    result_arguments,
)
from gerund.drivers.cpu.kernels.quantized.tiling import Tiling, plan_tiles
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT64
from gerund.ops.core.windows import Window, reach
from gerund.plan.tasks import Sizes

# So many products of two centred bytes add up to less than 2**24.
MOST_TAPS = 256
# A tile has a cache line of channels, in so many lines of the output.
_STRIP, _LINES = 64, 16
# A register tile.
_PIXELS, _VECTORS = 3, 4
_LARGEST_RING = 1 << 30
# A tap takes about as long as so many multiplications of a product.
_COST = 8


class DepthwiseArguments(Arguments):
    image: ImageArguments
    # Its groups are images, and its rows the lines of the output.
    tiling: Tiling
    # [tap, channel], and then a row for the bias.
    weights: Memory
    results: ResultArguments


@dataclass(frozen=True)
class WeighWindows:
    source: DType
    rounds: bool
    # Along a line. As a constant, it lets one address serve a whole register tile.
    stride: int

    def emit(self, k: TileCode, a: DepthwiseArguments) -> None:
        for strip in a.tiling.own_strips(k):
            stop = ((strip + 1) * _STRIP).at_most(a.image.channels)
            for run, lanes in channel_runs(k, strip * _STRIP, stop, _VECTORS):
                _Band(k, a, self, run, lanes).write()


class _Band:
    """Some vectors of channels, in this tile's lines."""

    def __init__(
        self, k: TileCode, a: DepthwiseArguments, spec: WeighWindows, run: Sequence[Val], lanes: int
    ) -> None:
        self._k, self._a, self._spec, self._run, self._lanes = k, a, spec, run, lanes
        down, across = a.image.down, a.image.across
        self._width, self._taps = len(run) * lanes, down.kernel * across.kernel
        self._slots = (down.kernel - 1) * down.dilation + 1
        pixels = across.output.ceil_div(_PIXELS) * _PIXELS
        self._length = (pixels - 1) * spec.stride + (across.kernel - 1) * across.dilation + 1
        self._ring = k.thread_scratch(FLOAT32)
        # Where in the ring each tap of a line's first window lies.
        self._places = k.stack(INT64, MOST_TAPS)

    def write(self) -> None:
        k, down, across = self._k, self._a.image.down, self._a.image.across
        image, first, count = self._a.tiling.block(k)
        # Lines count from the start of the padding.
        staged = k.variable(0)
        for y in k.range(first, first + count):
            top = y * down.stride
            for line in k.range(staged.value.at_least(top), top + self._slots):
                self._stage(image, line)
            staged.value = top + self._slots
            for row in k.range(down.kernel):
                start = self._start_of(top + row * down.dilation)
                for column in k.range(across.kernel):
                    place = start + column * across.dilation * self._width
                    self._places[row * across.kernel + column] = place
            self._write_line((image * down.output + y) * across.output)

    def _start_of(self, line: Val) -> Val:
        return line % self._slots * self._length * self._width

    def _stage(self, image: Val, line: Val) -> None:
        k, a, lanes = self._k, self._a.image, self._lanes
        y, target = line - a.down.begin, self._ring + self._start_of(line)
        is_inside = ((y >= 0) & (y < a.down.size)).to(INT64)
        low = a.across.begin.at_most(self._length)
        high = (low + a.across.size * is_inside).at_most(self._length)
        first = (image * a.down.size + y) * a.across.size - a.across.begin
        source = a.bytes.of(self._spec.source) + (first * a.channels + self._run[0])
        ahead = 2 * a.across.size * a.channels
        for x in k.range(low, high):
            (source + x * a.channels).prefetch(ahead)
            for i in range(0, self._width, lanes):
                value = (source + x * a.channels).load(i, lanes).to(FLOAT32)
                target.store(x * self._width + i, value - a.zero.to(FLOAT32))
        for start, stop in ((0, low), (high, self._length)):
            for x in k.range(start, stop):
                # Pinned, or LLVM would call memset for a pixel or two.
                target.store(pinned(x) * self._width, 0, self._width)

    def _write_line(self, first: Val) -> None:
        k, a, lanes, stride = self._k, self._a, self._lanes, self._spec.stride * self._width
        weights, pixels = a.weights.of(FLOAT32) + self._run[0], a.image.across.output
        results = Results(k, a.results, self._spec.source, self._spec.rounds)
        write = results.writer(self._run, lanes)

        def vectors(start: Pointer) -> list[Val]:
            return [start.load(i, lanes) for i in range(0, self._width, lanes)]

        for x in k.range(0, pixels, _PIXELS):
            bias = vectors(weights + self._taps * a.image.channels)
            sums = [list(map(k.variable, bias)) for _ in range(_PIXELS)]
            for tap in k.range(self._taps):
                source = self._ring + x * stride + self._places[tap]
                factors = vectors(weights + tap * a.image.channels)
                for i, totals in enumerate(sums):
                    values = vectors(source + i * stride)
                    for total, value, factor in zip(totals, values, factors, strict=True):
                        total.value = fma(value, factor, total.value)
            for i, totals in enumerate(sums):
                with k.when(x + i < pixels):
                    write([total.value for total in totals], first + x + i)


class Depthwise:
    name = "depthwise"

    def __init__(self, filters: Filters, context: Context) -> None:
        self._filters, self._context = filters, context
        form = filters.form

        def arrange() -> Array:
            return np.vstack([filters.centred().T, filters.bias(0, np.zeros(1))]).astype(FLOAT32)

        self._weights = filters.pack(context, "taps", arrange)
        self._results = result_arguments(filters.pack_scaling(context), form.result)
        self._function = context.compile(
            WeighWindows(form.source.dtype, form.result is not None, filters.strides[-1])
        )

    def launch(self, image: Sizes, window: Window) -> CpuLaunch | None:
        filters, context = self._filters, self._context
        slots, extent = (1, *reach(window, [1] * len(window.kernel)))[-2:]
        lines, pixels = (1, *window.output)[-2:]
        length = (pixels + _PIXELS) * filters.strides[-1] + extent
        ring_bytes = slots * length * _VECTORS * context.machine.lanes * FLOAT32.itemsize
        if ring_bytes > _LARGEST_RING:
            return None
        strips, cost = (
            -(-filters.total // _STRIP),
            image[0] * pixels * filters.total * filters.depth,
        )
        tiles, tiling = plan_tiles(context, image[0], lines, _LINES, 1, strips, cost * _COST)
        arguments = DepthwiseArguments(
            image=image_arguments(filters, image, window),
            tiling=tiling,
            weights=Ref.packed(self._weights),
            results=self._results,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=ring_bytes)
