"""Visits the elements of several strided tensors together, with rank and sizes as arguments."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gerund.drivers.cpu.dsl import Val
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.tile import TileCode
from gerund.plan.layouts import Axis

# Tiles start on a multiple of this, so that threads seldom write to one cache line.
_TILE_MULTIPLE = 64
# What starting on a row costs, in elements.
_ROW_COST = 32


def plan_walk(
    context: Context, axes: Sequence[Axis], cost: int = 1, multiple: int = _TILE_MULTIPLE
) -> tuple[int, list[int]]:
    """The number of tiles, and the integers that `Walk` takes; they must be a phase's last."""
    total = math.prod([axis[0] for axis in axes])
    integers = [number for axis in axes for number in axis]
    if len(axes) == 1:
        integers += (1,) * len(axes[0])
    tiles, per_tile = context.split(total, cost + _ROW_COST // max(axes[0][0], 1), multiple)
    return tiles, [total, per_tile, max(len(axes), 2), *integers]


class Run(NamedTuple):
    """Neighbours along the innermost axis, starting at its `column`."""

    offsets: list[Val]
    length: Val
    column: Val


class Walk:
    def __init__(self, k: TileCode, tensors: int) -> None:
        self._k = k
        self._total, self._per_tile, self._rank = k.integers(3)
        self._columns, *self.strides = k.integers(tensors + 1)
        self._rows, *self._row_strides = k.integers(tensors + 1)
        self._outer = k.remaining_integers()

    def runs(self) -> Iterator[Run]:
        """The loop over this tile's elements."""
        k, width = self._k, len(self.strides) + 1
        position = k.variable(k.tile * self._per_tile)
        end = (position.value + self._per_tile).at_most(self._total)
        with k.loop(lambda: position.value < end):
            line, first_column = divmod(position.value, self._columns)
            plane, first_row = divmod(line, self._rows)
            rest, row, column = map(k.variable, (plane, first_row, first_column))
            offsets = [k.variable(first_row * stride) for stride in self._row_strides]
            for outer in k.range(self._rank - 2):
                axis = self._outer + outer * width
                rest.value, index = divmod(rest.value, axis[0])
                for tensor, offset in enumerate(offsets):
                    offset.value += index * axis[tensor + 1]
            with k.loop(lambda: (row.value < self._rows) & (position.value < end)):
                length = (self._columns - column.value).at_most(end - position.value)
                pairs = zip(offsets, self.strides, strict=True)
                yield Run([o.value + column.value * s for o, s in pairs], length, column.value)
                position.value += length
                column.value = 0
                row.value += 1
                for offset, stride in zip(offsets, self._row_strides, strict=True):
                    offset.value += stride
