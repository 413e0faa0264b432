"""Walks windows over a channels-last image, for operators that treat each channel alone."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, select
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.tile import TileCode
from gerund.graph.dtypes import INT64
from gerund.graph.traced import least
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

# Vectors that are summed side by side, to hide the latency of each.
_VECTORS = 4
_LARGEST_STEP = 1 << 30


class _Axis(Arguments):
    size: Integer
    kernel: Integer
    stride: Integer
    dilation: Integer
    # The padding before and after.
    begin: Integer
    end: Integer
    output: Integer


class SlidingArguments(Arguments):
    image: Memory
    pixels: Integer
    per_tile: Integer
    channels: Integer
    axes: ListOf[_Axis]


class Pixel(NamedTuple):
    """An output pixel and the taps of its window that lie inside the image."""

    number: Val
    # The offset of channel 0 at the window's corner.
    corner: Val
    taps: Val
    # The taps that lie inside the image or its padding.
    padded_taps: Val


class Sliding:
    """The loops over a tile's output pixels, their taps and their channels."""

    def __init__(self, k: TileCode, a: SlidingArguments, rank: int) -> None:
        self._k = k
        self._start, self._stop = k.part(a.pixels, a.per_tile)
        self.channels = a.channels
        self._axes = a.axes.exactly(rank)
        self._table: Pointer = k.thread_scratch(INT64)

    def pixels(self) -> Iterator[Pixel]:
        """A run-time loop over the tile. Neighbours that have the same taps share their list."""
        k, last = self._k, self._axes[-1]
        done, stop = k.variable(self._start), self._stop
        with k.loop(lambda: done.value < stop):
            first = done.value
            starts: list[Val] = []
            rest = first
            for axis in reversed(self._axes):
                rest, index = divmod(rest, axis.output)
                starts.insert(0, index * axis.stride - axis.begin)
            corner, padded_taps = rest, k.index(1)
            for axis, start in zip(self._axes, starts, strict=True):
                corner = corner * axis.size + start
                padded_taps *= _taps_below(axis, axis.size + axis.end - start)
            room = last.size - 1 - (starts[-1] + (last.kernel - 1) * last.dilation)
            alike = select((starts[-1] >= 0) & (room >= 0), room // last.stride + 1, 1)
            alike = alike.at_most(last.output - first % last.output).at_most(stop - first)
            taps = self._list_taps(starts)
            for i in k.range(alike):
                at = (corner + i * last.stride) * self.channels
                yield Pixel(first + i, at, taps, padded_taps)
            done.value = first + alike

    def taps(self, pixel: Pixel) -> Iterator[tuple[Val, Val]]:
        """A run-time loop: the offset of channel 0 in the input, and in [tap, channel] weights."""
        for tap in self._k.range(pixel.taps):
            yield pixel.corner + self._table[2 * tap], self._table[2 * tap + 1]

    def vectors(self) -> Iterator[tuple[Sequence[Val], Lanes]]:
        """Covers the channels with groups of vectors: where each starts, and their lanes."""
        k, step = self._k, _VECTORS * self._k.lanes
        grouped = self.channels // step * step
        for channel in k.range(0, grouped, step):
            yield [channel + i * k.lanes for i in range(_VECTORS)], k.lanes
        for channel, lanes in k.vectors(grouped, self.channels):
            yield [channel], lanes

    def _list_taps(self, starts: Sequence[Val]) -> Val:
        k = self._k
        count = k.variable(0)
        bounds = [
            (_taps_below(axis, -start), _taps_below(axis, axis.size - start))
            for axis, start in zip(self._axes, starts, strict=True)
        ]

        def descend(depth: int, offset: Val, number: Val) -> None:
            if depth == len(self._axes):
                self._table[2 * count.value] = offset * self.channels
                self._table[2 * count.value + 1] = number * self.channels
                count.value += 1
                return
            axis = self._axes[depth]
            for tap in k.range(*bounds[depth]):
                moved = offset * axis.size + tap * axis.dilation
                descend(depth + 1, moved, number * axis.kernel + tap)

        descend(0, k.index(0), k.index(0))
        return count.value


def _taps_below(axis: _Axis, distance: Val) -> Val:
    """How many taps lie less than `distance` from the window's start."""
    return distance.at_least(0).ceil_div(axis.dilation).at_most(axis.kernel)


def is_modest(numbers: Iterable[Iterable[int]]) -> bool:
    """Whether a window's strides, dilations and padding leave offsets far from overflowing."""
    return all(abs(number) < _LARGEST_STEP for row in numbers for number in row)


def plan_sliding(
    context: Context, image: Sizes, window: Window
) -> tuple[int, SlidingArguments, int]:
    """The tiles, what `Sliding` takes for the node's first input, and a thread's scratch bytes."""
    pixels = image[0] * math.prod(window.output)
    taps = math.prod(map(least, window.kernel, image[2:]))
    tiles, per_tile = context.split(pixels, image[1] * (taps + 1) // 2)
    axes = [
        _Axis(
            size=size,
            kernel=kernel,
            stride=stride,
            dilation=dilation,
            begin=begin,
            end=end,
            output=output,
        )
        for size, kernel, stride, dilation, begin, end, output in zip(
            image[2:], *window, strict=True
        )
    ]
    arguments = SlidingArguments(
        image=Ref.input(0), pixels=pixels, per_tile=per_tile, channels=image[1], axes=axes
    )
    return tiles, arguments, 2 * taps * INT64.itemsize
