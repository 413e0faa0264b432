"""Copies matrices that arrive at run time into the arrangements that products read."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Code, Pointer, Val, transpose
from gerund.drivers.cpu.kernels.matmul.microkernel import panel_width
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32


def fill_panel(
    k: Code, panel: Pointer, source: Pointer, stride: Val, depth: Val, columns: Val, width: int
) -> None:
    """From `depth` rows that lie `stride` apart. Past `columns`, the panel gets zeros."""
    starts = range(0, width, k.lanes)
    with k.when(columns >= width):
        for i in k.range(depth):
            for at in starts:
                panel.store(i * width + at, source.load(i * stride + at, k.lanes))
    with k.otherwise():
        for i in k.range(depth):
            for at in starts:
                panel.store(i * width + at, source.load(i * stride + at, k.first(columns - at)))


def fill_panel_transposed(
    k: Code, panel: Pointer, source: Pointer, stride: Val, depth: Val, columns: Val, width: int
) -> None:
    """From `columns` rows that lie `stride` apart. Past those, the panel repeats the last.

    Up to a vector's lanes of rows past `depth` are overwritten.
    """
    for first in k.range(0, width, k.lanes):
        rows = [source + (first + lane).at_most(columns - 1) * stride for lane in range(k.lanes)]
        for i, lanes in k.vectors(0, depth):
            for offset, vector in enumerate(transpose([row.load(i, lanes) for row in rows])):
                panel.store((i + offset) * width + first, vector)


class PanelsArguments(Arguments):
    matrices: Memory
    staged: Memory
    depth: Integer
    columns: Integer
    # The panels of one matrix, and the elements from one to the next.
    panels: Integer
    panel_size: Integer
    # The panels of all matrices.
    count: Integer
    per_tile: Integer


@dataclass(frozen=True)
class StagePanels:
    """Each tile fills one float32 panel of a batch of right operands."""

    dtype: DType
    transposed: bool

    def emit(self, k: TileCode, a: PanelsArguments) -> None:
        matrices, staged = a.matrices.of(self.dtype), a.staged.of(FLOAT32)
        depth, columns = a.depth, a.columns
        width = panel_width(k.machine)
        for position in k.range(*k.part(a.count, a.per_tile)):
            batch, panel = divmod(position, a.panels)
            matrix, first = matrices + batch * depth * columns, panel * width
            target, left = staged + position * a.panel_size, columns - first
            if self.transposed:
                fill_panel_transposed(k, target, matrix + first * depth, depth, depth, left, width)
            else:
                fill_panel(k, target, matrix + first, columns, depth, left, width)


class RowsArguments(Arguments):
    matrices: Memory
    staged: Memory
    rows: Integer
    depth: Integer
    # The length of a staged row.
    padded: Integer
    # The rows of all matrices.
    count: Integer
    per_tile: Integer


@dataclass(frozen=True)
class StageRows:
    """Copies left operands into rows of another type and length, padded with zeros."""

    source: DType
    target: DType
    transposed: bool = False
    # Added to integers, to change their signedness.
    shift: int = 0

    def emit(self, k: TileCode, a: RowsArguments) -> None:
        matrices, staged = a.matrices.of(self.source), a.staged.of(self.target)
        rows, depth, padded = a.rows, a.depth, a.padded

        def convert(value: Val) -> Val:
            return value if value.is_float else value.to(self.target) + self.shift

        for position in k.range(*k.part(a.count, a.per_tile)):
            target = staged + position * padded
            if self.transposed:
                batch, row = divmod(position, rows)
                column = matrices + (batch * rows * depth + row)
                for i in k.range(depth):
                    target[i] = convert(column[i * rows])
            else:
                source = matrices + position * depth
                for i, lanes in k.vectors(0, depth, k.lanes * 4 // self.target.itemsize):
                    target.store(i, convert(source.load(i, lanes)), lanes)
            for i in k.range(depth, padded):
                target[i] = 0
