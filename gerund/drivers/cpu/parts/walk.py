"""Visits the elements of several strided tensors together, with rank and sizes as arguments."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gerund.drivers.cpu.arguments import Arguments, Integer, IntegerList, ListOf
from gerund.drivers.cpu.dsl import Val
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.tile import TileCode
from gerund.graph.traced import most
from gerund.plan.layouts import Axis

# Tiles start on a multiple of this, so that threads seldom write to one cache line.
_TILE_MULTIPLE = 64
# What starting on a row costs, in elements.
_ROW_COST = 32


class WalkAxis(Arguments):
    size: Integer
    # For each tensor, in elements.
    strides: IntegerList


class WalkArguments(Arguments):
    total: Integer
    per_tile: Integer
    # At least two, the innermost first.
    axes: ListOf[WalkAxis]


def plan_walk(
    context: Context, axes: Sequence[Axis], cost: int = 1, multiple: int = _TILE_MULTIPLE
) -> tuple[int, WalkArguments]:
    """The number of tiles, and what `Walk` takes."""
    total = math.prod([axis[0] for axis in axes])
    tiles, per_tile = context.split(total, cost + _ROW_COST // most(axes[0][0], 1), multiple)
    padded = axes if len(axes) > 1 else [axes[0], (1,) * len(axes[0])]
    listed = [WalkAxis(size=size, strides=strides) for size, *strides in padded]
    return tiles, WalkArguments(total=total, per_tile=per_tile, axes=listed)


class Run(NamedTuple):
    """Neighbours along the innermost axis, starting at its `column`."""

    offsets: list[Val]
    length: Val
    column: Val


class Walk:
    def __init__(self, k: TileCode, a: WalkArguments, tensors: int) -> None:
        self._k, self._a = k, a
        columns, rows = a.axes[0], a.axes[1]
        self._columns, self.strides = columns.size, columns.strides.exactly(tensors)
        self._rows, self._row_strides = rows.size, rows.strides.exactly(tensors)

    def runs(self) -> Iterator[Run]:
        """The loop over this tile's elements."""
        k, axes = self._k, self._a.axes
        start, end = k.part(self._a.total, self._a.per_tile)
        position = k.variable(start)
        with k.loop(lambda: position.value < end):
            line, first_column = divmod(position.value, self._columns)
            plane, first_row = divmod(line, self._rows)
            rest, row, column = map(k.variable, (plane, first_row, first_column))
            offsets = [k.variable(first_row * stride) for stride in self._row_strides]
            for outer in k.range(2, axes.count):
                axis = axes[outer]
                rest.value, index = divmod(rest.value, axis.size)
                for tensor, offset in enumerate(offsets):
                    offset.value += index * axis.strides[tensor]
            with k.loop(lambda: (row.value < self._rows) & (position.value < end)):
                length = (self._columns - column.value).at_most(end - position.value)
                pairs = zip(offsets, self.strides, strict=True)
                yield Run([o.value + column.value * s for o, s in pairs], length, column.value)
                position.value += length
                column.value = 0
                row.value += 1
                for offset, stride in zip(offsets, self._row_strides, strict=True):
                    offset.value += stride
