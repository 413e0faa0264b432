"""The products of a recurrent layer: of all steps' inputs at once, and of one step's few rows."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    RegisterTile,
    panel_width,
    row_tiles,
    tile_vectors,
)
from gerund.drivers.cpu.kernels.spatial.product import Rows, Share, ShareArguments
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32

# So many independent sums keep both FMA pipes busy.
_SUMS_IN_FLIGHT = 8


def multiply(
    k: TileCode,
    left: Rows,
    rows: Val,
    panels: Pointer,
    count: Val,
    depth: Val,
    sums: Rows,
    turn: Val,
) -> None:
    """`sums = left @ panels`, for `count` panels. A row's bits do not depend on the other rows.

    Odd turns take the panels last to first, and so start with those that are still in the cache.
    """
    width, vectors = panel_width(k.machine), tile_vectors(k.machine)

    def in_turn(i: Val, among: Val) -> Val:
        return select((turn & 1) != 0, among - 1 - i, i)

    done = k.variable(0)
    for height in (1, 2):
        abreast = _SUMS_IN_FLIGHT // (height * vectors)
        if abreast < 2:
            continue
        with k.when(rows == height):
            blocks = count // abreast
            done.value = blocks * abreast
            for block in k.range(blocks):
                first = in_turn(block, blocks) * abreast
                starts = [panels + (first + i) * depth * width for i in range(abreast)]
                tile = RegisterTile(k, height, abreast * vectors)
                for at in k.range(depth):
                    right = [
                        (start + at * width).load(vector * k.lanes, k.lanes)
                        for start in starts
                        for vector in range(vectors)
                    ]
                    tile.update([left.at(row)[at] for row in range(height)].__getitem__, right)
                tile.store(sums.start + first * width, sums.stride)
    rest = count - done.value
    for i in k.range(rest):
        panel = done.value + in_turn(i, rest)
        for row, height in row_tiles(k, rows):
            tile = RegisterTile(k, height)
            lines = [left.at(row + line) for line in range(height)]
            tile.accumulate(lines, panels + panel * depth * width, depth)
            tile.store(sums.at(row) + panel * width, sums.stride)


class InputArguments(Arguments):
    x: Memory
    weights: Memory
    # [direction, row of x, column]
    products: Memory
    depth: Integer
    # Its groups are the directions.
    share: ShareArguments


@dataclass(frozen=True)
class MultiplyInputs:
    dtype: DType

    def emit(self, k: TileCode, a: InputArguments) -> None:
        share, width = Share(k, a.share), panel_width(k.machine)
        x = a.x.of(self.dtype) + share.first_row * a.depth
        if k.guard:
            # A gate would turn an infinite input into a finite number.
            with k.when((share.group == 0) & (share.first_panel == 0)):
                for i, lanes in k.vectors(0, share.rows * a.depth):
                    k.note(x.load(i, lanes))
        panel, columns = share.group * share.panels + share.first_panel, share.panels * width
        corner = (
            share.group * a.share.rows + share.first_row
        ) * columns + share.first_panel * width
        multiply(
            k,
            Rows(x, a.depth),
            share.rows,
            a.weights.of(FLOAT32) + panel * a.depth * width,
            share.end_panel - share.first_panel,
            a.depth,
            Rows(a.products.of(FLOAT32) + corner, columns),
            k.index(0),
        )
