"""Copies the windows of a block of output pixels into rows, with zeros for padding."""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gerund.drivers.cpu.dsl import Partial, Pointer, Val, Variable, select
from gerund.drivers.cpu.kernels.spatial.product import Rows
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import INT32, INT64
from gerund.plan.tasks import Sizes

_AT_BORDER = 1 << 62


Number = TypeVar("Number", int, Val)


class Axis(NamedTuple, Generic[Number]):
    """How a grid of pixels walks along one axis of the input and of the output."""

    pixels: Number
    # Pixel i has its window's offset 0 at `origin + i * stride` of `size` input positions.
    origin: Number
    stride: Number
    size: Number
    # The lowest and the highest offset of a tap.
    lowest: Number
    highest: Number
    # Elements between neighbouring input positions, and between the outputs of neighbours.
    input_step: Number
    output_step: Number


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
    """Takes the pointers of the image and its runs, and the integers of `Patches.integers`."""

    def __init__(self, k: TileCode, image: Pointer, rank: int) -> None:
        self._k = k
        self._image = image
        self._runs = k.pointer(INT64)
        self._run_count, self._elements, self._channel_step, self._first_output = k.integers(4)
        # The batch counts as an axis too.
        self._axes = [Axis(*k.integers(len(Axis._fields))) for _ in range(rank + 1)]

    @staticmethod
    def integers(
        runs: Array, image: Sizes, channel_step: int, first_output: int, axes: Sequence[Axis[int]]
    ) -> list[int]:
        head = [len(runs), math.prod(image), channel_step, first_output]
        return head + [number for axis in axes for number in axis]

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
        for run in k.range(self._run_count):
            fields = self._runs + run * (rank + 3)
            offsets = [fields[axis] for axis in range(rank)]
            length = fields[rank + 1]
            start = (channel + fields[rank]) * self._channel_step
            for offset, axis in zip(offsets, self._axes[1:], strict=True):
                start += offset * axis.input_step
            # Whole vectors are copied, which must not reach past the image.
            limit = self._elements - start - length.ceil_div(k.lanes) * k.lanes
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
        for pixels, *_ in reversed(self._axes):
            rest, start = divmod(rest, pixels)
            indices.insert(0, k.variable(start))
        for row in k.range(count):
            entry = table + row * (rank + 2)
            base, output, inside = k.index(0), self._first_output, k.index(0) == 0
            for axis, (index, fields) in enumerate(zip(indices, self._axes, strict=True)):
                _, origin, stride, size, lowest, highest, input_step, output_step = fields
                at = origin + index.value * stride
                base += at * input_step
                output += index.value * output_step
                if axis:
                    inside &= (at + lowest >= 0) & (at + highest < size)
                    entry[1 + axis] = at
            entry[0], entry[1], outputs[row] = select(inside, base, _AT_BORDER), base, output
            carry = k.index(1)
            for index, (pixels, *_) in zip(indices[::-1], self._axes[::-1], strict=True):
                following = index.value + carry
                index.value = select(following == pixels, 0, following)
                carry = (following == pixels).to(INT64)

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
