"""Copies between strided tensors, on which every operator that only moves data is built."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, shuffle, transpose
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Function, Phase
from gerund.drivers.cpu.parts.emitter import check
from gerund.drivers.cpu.parts.walk import Walk, WalkArguments, plan_walk
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Value
from gerund.graph.traced import least
from gerund.lower.expression import Check, check_for
from gerund.plan.layouts import Axis, coalesce

# The side of the squares that a transpose goes through, in elements.
_SQUARE = 32


class BytesArguments(Arguments):
    target: Memory
    source: Memory
    size: Integer
    per_tile: Integer


@dataclass(frozen=True)
class CopyBytes:
    def emit(self, k: TileCode, a: BytesArguments) -> None:
        target, source = a.target.of(np.uint8), a.source.of(np.uint8)
        start, stop = k.part(a.size, a.per_tile)
        (target + start).copy_from(source + start, stop - start)


def copy_bytes(context: Context, size: int) -> CpuLaunch:
    tiles, words = context.split(-(-size // 8), multiple=8)
    arguments = BytesArguments(
        target=Ref.output(), source=Ref.input(0), size=size, per_tile=8 * words
    )
    return CpuLaunch([context.compile(CopyBytes()).phase(tiles, arguments)])


@dataclass(frozen=True)
class Element:
    """What a copy knows of its elements: their size, and their type only if the guard asks."""

    dtype: DType
    check: Check

    @staticmethod
    def of(value: Value, context: Context) -> "Element":
        assert value.dtype is not None
        kind = check_for(value) if context.guard else Check.NONE
        unchecked = np.dtype(f"u{value.dtype.itemsize}")
        return Element(unchecked if kind is Check.NONE else value.dtype, kind)

    @property
    def bits(self) -> DType:
        """The type that the elements are moved as."""
        return np.dtype(f"u{self.dtype.itemsize}")

    def load(self, k: TileCode, source: Pointer, offset: int | Val, lanes: int = 1) -> Val:
        """The bits as they are, even those of a NaN."""
        check(k, source.view(self.dtype).load(offset, lanes), self.check)
        return source.load(offset, lanes)

    def copy(
        self, k: TileCode, to: Pointer, start: Pointer, length: Val, steps: Sequence[int | Val]
    ) -> None:
        """Copy a run, with these steps in the target and the source."""
        target_step, source_step = map(k.index, steps)
        lanes = 4 * k.lanes // self.dtype.itemsize
        is_dense = (target_step == 1) & (length >= lanes)
        copies, fills, reverses = (is_dense & (source_step == step) for step in (1, 0, -1))
        # The last vector overlaps the one before it, which beats a masked store.
        last = length - lanes
        with k.when(copies):
            for i in k.range(0, last - lanes, 2 * lanes):
                for at in (i, i + lanes):
                    to.store(at, self.load(k, start, at, lanes))
            for at in ((last - lanes).at_least(0), last):
                to.store(at, self.load(k, start, at, lanes))
        with k.when(fills):
            value = self.load(k, start, 0)
            for i in k.range(0, last, lanes):
                to.store(i, value, lanes)
            to.store(last, value, lanes)
        with k.when(reverses):
            for i in k.range(0, length, lanes):
                at = i.at_most(last)
                backwards = self.load(k, start, 1 - lanes - at, lanes)
                to.store(at, shuffle(backwards, reversed(range(lanes))))
        with k.when(~(copies | fills | reverses)):
            for i in k.range(length):
                to[i * target_step] = self.load(k, start, i * source_step)


def is_copyable(value: Value) -> bool:
    return value.dtype is not None and value.dtype.itemsize <= 8


class RunsArguments(Arguments):
    target: Memory
    source: Memory
    walk: WalkArguments


@dataclass(frozen=True)
class CopyRuns:
    element: Element

    def emit(self, k: TileCode, a: RunsArguments) -> None:
        target, source = a.target.of(self.element.bits), a.source.of(self.element.bits)
        walk = Walk(k, a.walk, 2)
        for (target_at, source_at), length, _ in walk.runs():
            self.element.copy(k, target + target_at, source + source_at, length, walk.strides)


class TransposeArguments(Arguments):
    target: Memory
    source: Memory
    rows: Integer
    columns: Integer
    # Between the target's rows, and between the source's columns.
    row_stride: Integer
    column_stride: Integer
    squares: WalkArguments


@dataclass(frozen=True)
class CopyTransposed:
    """Target rows are contiguous, and so are source columns. The walk is over squares."""

    element: Element

    def emit(self, k: TileCode, a: TransposeArguments) -> None:
        load = partial(self.element.load, k)
        target, source = a.target.of(self.element.bits), a.source.of(self.element.bits)
        rows, columns, row_stride, column_stride = a.rows, a.columns, a.row_stride, a.column_stride
        # Two more "tensors" count the first row and column of a square.
        walk = Walk(k, a.squares, 4)
        side = 8 if k.lanes >= 8 and source.dtype.itemsize < 8 else 4

        def block(to: Pointer, start: Pointer, row: Val, column: Val) -> None:
            lines = [load(start, (column + i) * column_stride + row, side) for i in range(side)]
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
                            to[row * row_stride + column] = load(
                                start, column * column_stride + row
                            )


class Copier:
    """Plans copies into a value. `transposes` also compiles the fast path for swapped axes."""

    def __init__(self, context: Context, target: Value, *, transposes: bool = False) -> None:
        self._context = context
        element = Element.of(target, context)
        self.itemsize = element.dtype.itemsize
        self._runs = context.compile(CopyRuns(element))
        self._transposed = context.compile(CopyTransposed(element)) if transposes else None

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
                    return self._transpose(self._transposed, axes, across, target, source)
        tiles, walk = plan_walk(self._context, axes, 1 if abs(source_stride) <= 1 else 4)
        return self._runs.phase(tiles, RunsArguments(target=target, source=source, walk=walk))

    def _transpose(
        self,
        function: Function[TransposeArguments],
        axes: list[Axis],
        across: Axis,
        target: Ref,
        source: Ref,
    ) -> Phase:
        (columns, _, column_stride), (rows, row_stride, _) = axes[0], across
        squares = [
            (-(-columns // _SQUARE), _SQUARE, _SQUARE * column_stride, 0, _SQUARE),
            (-(-rows // _SQUARE), _SQUARE * row_stride, _SQUARE, _SQUARE, 0),
            *((*axis, 0, 0) for axis in axes[1:] if axis is not across),
        ]
        cost = 2 * least(rows, _SQUARE) * least(columns, _SQUARE)
        tiles, walk = plan_walk(self._context, squares, cost, multiple=1)
        arguments = TransposeArguments(
            target=target,
            source=source,
            rows=rows,
            columns=columns,
            row_stride=row_stride,
            column_stride=column_stride,
            squares=walk,
        )
        return function.phase(tiles, arguments)
