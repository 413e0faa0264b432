"""The matrix product inside every dense convolution, and how it is shared between threads."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer
from gerund.drivers.cpu.dsl import Pointer, Val, fma
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    TILE_ROWS,
    UNROLL,
    Prefetch,
    RegisterTile,
    pack_panels,
)
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import INT64
from gerund.graph.traced import least, most, pick

LINE_FLOATS = 16

# Fewer multiplications than this are done sooner than they are handed to another thread.
_SMALLEST_SHARE = 200_000
_SHARES_PER_THREAD = 16


class Rows(NamedTuple):
    """A matrix whose rows lie `stride` elements apart."""

    start: Pointer
    stride: Val | int

    def at(self, row: Val | int) -> Pointer:
        return self.start + row * self.stride


class RowTiles:
    """Covers `count` rows with register tiles whose heights differ by one at most."""

    def __init__(self, k: TileCode, count: Val) -> None:
        self._k = k
        self.count = count.ceil_div(TILE_ROWS)
        self._low, self._taller = divmod(count, self.count)

    def __iter__(self) -> Iterator[tuple[Val, Val, Val]]:
        """A run-time loop: the tile's number, its first row and its height."""
        for tile in self._k.range(self.count):
            row = tile * self._low + tile.at_most(self._taller)
            yield tile, row, self._low + (tile < self._taller).to(INT64)


def multiply_tile(
    k: TileCode,
    height: Val,
    left: Rows,
    panel: Pointer,
    depth: Val,
    initial: Rows,
    sums: Pointer,
    ahead: tuple[Pointer, Val],
    width: int,
    multiply_add: Callable[[Val, Val, Val], Val] = fma,
) -> None:
    """`sums = initial + left @ panel` for `height` rows.

    Meanwhile it prefetches from `ahead[0]` on, `ahead[1]` bytes for each element of depth.
    """
    prefetch = Prefetch(*ahead, min(max(width // LINE_FLOATS, 1), UNROLL))
    for rows in range(TILE_ROWS, 0, -1):
        with k.when(height == rows):
            tile = RegisterTile(k, rows, width // k.lanes, multiply_add=multiply_add)
            tile.load(*initial)
            tile.accumulate([left.at(row) for row in range(rows)], panel, depth, prefetch)
            tile.store(sums, width)


class ShareArguments(Arguments):
    rows: Integer
    block_rows: Integer
    groups: Integer
    chunks: Integer
    chunk_panels: Integer
    panels: Integer


class Shares(NamedTuple):
    """A phase's tiles: for each block of rows and each group, a number of chunks of panels."""

    blocks: int
    block_rows: int
    chunks: int
    chunk_panels: int

    @staticmethod
    def of(rows: int, tallest: int, groups: int, panels: int, work: int, threads: int) -> "Shares":
        """Blocks hold at most `tallest` rows, and `work` counts all multiplications."""
        wanted = most(least(work // _SMALLEST_SHARE, threads * _SHARES_PER_THREAD), 1)
        wanted = wanted if threads > 1 else 1
        blocks = ceil_div(rows, tallest)
        # Where panels are too few to go round, lower blocks have to do.
        blocks = most(blocks, least(ceil_div(wanted, 4 * groups * panels), rows // TILE_ROWS))
        blocks = pick(blocks > threads, round_up(blocks, threads), blocks)
        block_rows = ceil_div(rows, blocks)
        blocks = ceil_div(rows, block_rows)
        chunk_panels = most(panels * blocks * groups // wanted, 1)
        chunk_panels = ceil_div(panels, ceil_div(panels, chunk_panels))
        return Shares(blocks, block_rows, ceil_div(panels, chunk_panels), chunk_panels)

    def arguments(self, rows: int, groups: int, panels: int) -> ShareArguments:
        return ShareArguments(
            rows=rows,
            block_rows=self.block_rows,
            groups=groups,
            chunks=self.chunks,
            chunk_panels=self.chunk_panels,
            panels=panels,
        )


class Share:
    """The part of `Shares` that a tile computes."""

    def __init__(self, k: TileCode, a: ShareArguments) -> None:
        self.block_rows, self.panels = a.block_rows, a.panels
        operand, chunk = divmod(k.tile, a.chunks)
        block, self.group = divmod(operand, a.groups)
        self.first_row = block * a.block_rows
        self.rows = a.block_rows.at_most(a.rows - self.first_row)
        self.first_panel = chunk * a.chunk_panels
        self.end_panel = (self.first_panel + a.chunk_panels).at_most(a.panels)
        # Whether the left operand is not the one that this thread's last tile left in scratch.
        self.is_new = (k.previous_tile < 0) | (k.previous_tile // a.chunks != operand)


def pack_overlapping(matrix: Array, width: int) -> Array:
    """As `pack_panels`, but a last panel that would be partial starts early enough to be whole.

    Storing some results twice costs less than storing part of a vector.
    """
    columns = matrix.shape[-1]
    if columns > width and columns % width:
        matrix = np.concatenate([matrix[..., : columns // width * width], matrix[..., -width:]], -1)
    return pack_panels(matrix, width)


def first_column(panel: Val, columns: Val, width: int) -> Val:
    """Where a panel of `pack_overlapping` starts."""
    return (panel * width).at_most(columns - width).at_least(0)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
