"""Copies between strided tensors, on which every operator that only moves data is built."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import Pointer, Val, transpose
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Phase, Ref
from gerund.drivers.cpu.tile import TileCode
from gerund.drivers.cpu.walk import Axis, Walk, coalesce, plan_walk

# From this many bytes, the C library copies faster than a plain loop.
_LONG_RUN_BYTES = 2048
# The side of the squares that a transpose goes through, in elements.
_SQUARE = 32


@dataclass(frozen=True)
class CopyBytes:
    def emit(self, k: TileCode) -> None:
        target, source = k.pointer(np.uint8), k.pointer(np.uint8)
        size, per_tile = k.integers(2)
        start = k.tile * per_tile
        (target + start).copy_from(source + start, per_tile.at_most(size - start))


def copy_bytes(context: Context, size: int) -> CpuLaunch:
    tiles, words = context.split(-(-size // 8), multiple=8)
    refs = (Ref.output(), Ref.input(0))
    return CpuLaunch([Phase(context.compile(CopyBytes()), tiles, refs, (size, 8 * words))])


@dataclass(frozen=True)
class CopyRuns:
    itemsize: int

    def emit(self, k: TileCode) -> None:
        target, source = (k.pointer(f"u{self.itemsize}") for _ in range(2))
        walk = Walk(k, 2)
        target_stride, source_stride = walk.strides
        lanes = 4 * k.lanes // self.itemsize
        for (target_at, source_at), length, _ in walk.runs():
            to, start = target + target_at, source + source_at
            is_dense = (target_stride == 1) & (length >= lanes)
            copies, fills = is_dense & (source_stride == 1), is_dense & (source_stride == 0)
            is_long = length >= _LONG_RUN_BYTES // self.itemsize
            with k.when(copies & is_long):
                to.copy_from(start, length)
            # The last vector overlaps the one before it, which beats a masked store.
            with k.when(copies & ~is_long):
                for i in k.range(0, length - lanes, lanes):
                    to.store(i, start.load(i, lanes))
                to.store(length - lanes, start.load(length - lanes, lanes))
            with k.when(fills):
                value = start[0]
                for i in k.range(0, length - lanes, lanes):
                    to.store(i, value, lanes)
                to.store(length - lanes, value, lanes)
            with k.when(~(copies | fills)):
                for i in k.range(length):
                    to[i * target_stride] = start[i * source_stride]


@dataclass(frozen=True)
class CopyTransposed:
    """Target rows are contiguous, and so are source columns. The walk is over squares."""

    itemsize: int

    def emit(self, k: TileCode) -> None:
        target, source = (k.pointer(f"u{self.itemsize}") for _ in range(2))
        rows, columns, row_stride, column_stride = k.integers(4)
        # Two more "tensors" count the first row and column of a square.
        walk = Walk(k, 4)
        side = 8 if k.lanes >= 8 and self.itemsize < 8 else 4

        def block(to: Pointer, start: Pointer, row: Val, column: Val) -> None:
            lines = [start.load((column + i) * column_stride + row, side) for i in range(side)]
            for i, line in enumerate(transpose(lines)):
                to.store((row + i) * row_stride + column, line)

        for run in walk.runs():
            for square in k.range(run.length):
                target_at, source_at, top, left = (
                    offset + square * stride
                    for offset, stride in zip(run.offsets, walk.strides, strict=True)
                )
                to, start = target + target_at, source + source_at
                height, width = (rows - top).at_most(_SQUARE), (columns - left).at_most(_SQUARE)
                with k.when((height >= side) & (width >= side)):
                    for row in k.range(0, height, side):
                        for column in k.range(0, width, side):
                            block(
                                to, start, row.at_most(height - side), column.at_most(width - side)
                            )
                with k.otherwise():
                    for row in k.range(height):
                        for column in k.range(width):
                            to[row * row_stride + column] = start[column * column_stride + row]


class Copier:
    """Plans copies of elements of one size. Without `transposes` they are right but may be slow."""

    def __init__(self, context: Context, itemsize: int, *, transposes: bool = False) -> None:
        self._context = context
        self._itemsize = itemsize
        self._runs = context.compile(CopyRuns(itemsize))
        self._transposed = context.compile(CopyTransposed(itemsize)) if transposes else None

    def phase(
        self,
        shape: Sequence[int],
        target: Ref,
        target_strides: Sequence[int],
        source: Ref,
        source_strides: Sequence[int],
    ) -> Phase:
        axes = coalesce(shape, (target_strides, source_strides))
        _, target_stride, source_stride = axes[0]
        if self._transposed and target_stride == 1 and source_stride > 1:
            for across in axes:
                if across[2] == 1:
                    return self._transpose(self._transposed, axes, across, (target, source))
        tiles, integers = plan_walk(self._context, axes, 1 if source_stride in (0, 1) else 4)
        return Phase(self._runs, tiles, (target, source), integers)

    def _transpose(
        self, function: int, axes: list[Axis], across: Axis, refs: Sequence[Ref]
    ) -> Phase:
        (columns, _, column_stride), (rows, row_stride, _) = axes[0], across
        squares = [
            (-(-columns // _SQUARE), _SQUARE, _SQUARE * column_stride, 0, _SQUARE),
            (-(-rows // _SQUARE), _SQUARE * row_stride, _SQUARE, _SQUARE, 0),
            *((*axis, 0, 0) for axis in axes[1:] if axis is not across),
        ]
        cost = 2 * min(rows, _SQUARE) * min(columns, _SQUARE)
        tiles, integers = plan_walk(self._context, squares, cost, multiple=1)
        return Phase(function, tiles, refs, (rows, columns, row_stride, column_stride, *integers))
