"""Copies the windows of a block of output pixels into rows, with zeros for padding."""

import math
from collections.abc import Sequence

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory
from gerund.drivers.cpu.dsl import Partial, Pointer, Val, Variable, select
from gerund.drivers.cpu.kernels.spatial.product import Rows
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import INT32, INT64
from gerund.plan.tasks import Sizes

_AT_BORDER = 1 << 62


class GridAxis(Arguments):
    """How a grid of pixels walks along one axis of the input and of the output."""

    pixels: Integer
    # Pixel i has its window's offset 0 at `origin + i * stride` of `size` input positions.
    origin: Integer
    stride: Integer
    size: Integer
    # The lowest and the highest offset of a tap.
    lowest: Integer
    highest: Integer
    # Elements between neighbouring input positions, and between the outputs of neighbours.
    input_step: Integer
    output_step: Integer


class PatchArguments(Arguments):
    image: Memory
    # What `window_runs` made.
    runs: Memory
    run_count: Integer
    # The image's elements, and those between neighbouring channels.
    elements: Integer
    channel_step: Integer
    # The offset of the first pixel's output.
    first_output: Integer
    # The batch comes first.
    axes: ListOf[GridAxis]


def window_runs(taps: Sequence[Sizes], channels: int, *, planar: bool, dense: bool) -> Array:
    """Cut a window into runs that are contiguous in memory.

    A row holds the first tap's offsets, the channel, the length, and the elements per tap. The
    window is in the order (channel, tap) if `planar`, else (tap, channel). `dense` says that
    nothing lies between the elements of neighbouring taps.
    """
    unit = 1 if planar else channels
    runs: list[list[int]] = []
    for channel in range(channels if planar else 1):
        previous = None
        for tap in taps:
            if dense and previous == (*tap[:-1], tap[-1] - 1):
                runs[-1][-2] += unit
            else:
                runs.append([*tap, channel, unit, unit])
            previous = tap
    return np.array(runs, INT64).reshape(len(runs), -1 if runs else 1)


def element_steps(shape: Sizes, *, planar: bool) -> list[int]:
    """The elements between neighbours along each logical axis."""
    order = list(range(len(shape))) if planar else [0, *range(2, len(shape)), 1]
    return [
        math.prod(shape[a] for a in order[order.index(axis) + 1 :]) for axis in range(len(shape))
    ]


class Patches:
    """The code that gathers windows."""

    def __init__(self, k: TileCode, a: PatchArguments, image: DType, rank: int) -> None:
        self._k, self._a = k, a
        self._image, self._runs = a.image.of(image), a.runs.of(INT64)
        self._axes = a.axes.exactly(rank + 1)

    @staticmethod
    def table_bytes(rank: int, rows: int) -> int:
        return (rank + 2) * rows * INT64.itemsize

    def gather(
        self, first: Val, count: Val, channel: Val, rows: Rows, outputs: Pointer, table: Pointer
    ) -> None:
        """Fill `rows` for the pixels from `first` on, and `outputs` with their offsets.

        A row may be overrun by less than a vector.
        """
        k, rank = self._k, len(self._axes) - 1
        self._locate(first, count, outputs, table)
        column = k.variable(0)
        for run in k.range(self._a.run_count):
            fields = self._runs + run * (rank + 3)
            offsets = [fields[axis] for axis in range(rank)]
            length = fields[rank + 1]
            start = (channel + fields[rank]) * self._a.channel_step
            for offset, axis in zip(offsets, self._axes[1:], strict=True):
                start += offset * axis.input_step
            # Whole vectors are copied, which must not reach past the image.
            limit = self._a.elements - start - length.ceil_div(k.lanes) * k.lanes
            for is_short in (True, False):
                with k.when((length <= k.lanes) == is_short):
                    for row in k.range(count):
                        entry, target = table + row * (rank + 2), rows.at(row) + column.value
                        with k.when(entry[0] <= limit, likely=True):
                            source = self._image + (entry[0] + start)
                            for i in [0] if is_short else k.range(0, length, k.lanes):
                                target.store(i, source.load(i, k.lanes))
                        with k.otherwise():
                            at = [entry[2 + axis] + offset for axis, offset in enumerate(offsets)]
                            source = self._image + (entry[1] + start)
                            self._copy_clipped(source, target, at, length, fields[rank + 2])
            column.value += length

    def _locate(self, first: Val, count: Val, outputs: Pointer, table: Pointer) -> None:
        """Note each window's place: if it is all inside, in any case, and along each axis."""
        k, rank = self._k, len(self._axes) - 1
        indices: list[Variable] = []
        rest = first
        for axis in reversed(self._axes):
            rest, start = divmod(rest, axis.pixels)
            indices.insert(0, k.variable(start))
        for row in k.range(count):
            entry = table + row * (rank + 2)
            base, output, inside = k.index(0), self._a.first_output, k.index(0) == 0
            for number, (index, axis) in enumerate(zip(indices, self._axes, strict=True)):
                at = axis.origin + index.value * axis.stride
                base += at * axis.input_step
                output += index.value * axis.output_step
                if number:
                    inside &= (at + axis.lowest >= 0) & (at + axis.highest < axis.size)
                    entry[1 + number] = at
            entry[0], entry[1], outputs[row] = select(inside, base, _AT_BORDER), base, output
            carry = k.index(1)
            for index, axis in zip(indices[::-1], self._axes[::-1], strict=True):
                following = index.value + carry
                index.value = select(following == axis.pixels, 0, following)
                carry = (following == axis.pixels).to(INT64)

    def _copy_clipped(
        self, source: Pointer, target: Pointer, at: Sequence[Val], length: Val, unit: Val
    ) -> None:
        k = self._k
        sizes = [axis.size for axis in self._axes[1:]]
        begin, end = -at[-1] * unit, ((sizes[-1] - at[-1]) * unit).at_most(length)
        for position, size in zip(at[:-1], sizes, strict=False):
            end = select((position >= 0) & (position < size), end, 0)
        begin, end = (bound.at_least(0).at_most(length).to(INT32) for bound in (begin, end))
        for i in k.range(0, length, k.lanes):
            element = k.vector(range(k.lanes)) + i.to(INT32)
            inside = (element >= begin) & (element < end)
            values = k.variable(k.zeros())
            # Even a load with no lane set is slow where the address is not mapped.
            with k.when(begin < end):
                values.value = source.load(i, Partial(inside))
            target.store(i, values.value)
