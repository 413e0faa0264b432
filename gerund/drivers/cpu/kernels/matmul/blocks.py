"""The blocked loop nest of a matrix product, and how it is cut into tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, select
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    TILE_ROWS,
    UNROLL,
    Prefetch,
    RegisterTile,
    panel_width,
    row_tiles,
)
from gerund.drivers.cpu.parts.row_operands import IndexMap, RowExpression
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType

# A chunk of a panel stays in L1 while every row of a block passes over it.
CHUNK_BYTES = 24 << 10
# A single tile reads each weight once, so prefetching need run only this far ahead.
_STREAMED_CHUNK_BYTES = 2 << 10
_MOST_ROWS = 96
_GROUP_COLUMNS = 64
# The rows of a block stay in L2 from one panel to the next if they take no more than this.
_RESIDENT_BYTES = 256 << 10
# Fewer steps of a vector than this are not worth a tile of their own.
_SMALLEST_TILE = 8192
_ROWS_AHEAD = 4


class Arithmetic(Protocol):
    """How sums are made. A step of depth is one 32-bit element of a row."""

    @property
    def sums(self) -> DType: ...

    @property
    def panels(self) -> DType: ...

    @property
    def tallest(self) -> int: ...

    def tile(self, k: TileCode, rows: int) -> RegisterTile: ...

    def correction(self, k: TileCode, first_buffer: Val) -> Callable[[Val, Val, Lanes], Val]:
        """A function of (sums, column, lanes) that gives the product."""


class Problem(NamedTuple):
    """The first integers of `MultiplyBlocks`: the sizes of one matrix of a batch."""

    rows: int
    columns: int
    depth: int
    # Elements from one panel to the next.
    panel_size: int
    branches: int


class Blocking(NamedTuple):
    """The next integers. A tile is a block of rows by a group of panels of one branch."""

    block_rows: int
    row_blocks: int
    group_panels: int
    groups: int
    chunk: int

    def tiles(self, problem: Problem) -> int:
        return self.row_blocks * problem.branches * self.groups

    def sums_bytes(self, context: Context) -> int:
        return self.block_rows * self.group_panels * panel_width(context.machine) * 4


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest nearly equal parts, none much larger than `most`."""
    parts = -(-total // most)
    return -(-total // (parts * multiple)) * multiple


def plan_blocks(context: Context, batch: int, problem: Problem) -> Blocking:
    rows, columns, depth, _, branches = problem
    width = panel_width(context.machine)
    panels = -(-columns // width)
    block_rows = even_share(rows, _MOST_ROWS)
    if batch * branches * panels < 2 * context.threads:
        block_rows = min(block_rows, even_share(rows, max(12, -(-rows // context.threads))))
    row_blocks = -(-rows // block_rows)

    # Wide groups read the rows less often; narrow ones balance the threads.
    widest = _GROUP_COLUMNS * (1 if block_rows * depth * 4 <= _RESIDENT_BYTES else 2) // width
    wanted = -(-4 * context.threads // (batch * row_blocks * branches))
    steps = max(block_rows, 4) * depth * (width // context.machine.lanes)
    group_panels = max(1, min(widest, panels // wanted), min(-(-_SMALLEST_TILE // steps), panels))
    chunk_bytes = CHUNK_BYTES if rows > TILE_ROWS else _STREAMED_CHUNK_BYTES
    chunk = even_share(depth, chunk_bytes // (width * 4), UNROLL)
    return Blocking(block_rows, row_blocks, group_panels, -(-panels // group_panels), chunk)


class Block(NamedTuple):
    """What a tile multiplies, and where the sums go."""

    left: Pointer
    rows: Val
    depth: Val
    chunk: Val
    right: Pointer
    panels: Val
    panel_size: Val
    sums: Pointer
    stride: Val
    # Whether the thread's last tile had other rows.
    has_new_rows: Val

    def after(self, panel: Val, count: int, done: Val, width: int) -> Pointer:
        """Where the weights go on after this chunk of `count` panels from `panel`."""
        next_chunk = done + self.chunk
        wrapped = select(next_chunk < self.depth, next_chunk * width, self.panels * self.panel_size)
        beside = (panel + count) * self.panel_size + done * width
        return self.right + select(panel + count < self.panels, beside, wrapped)


@dataclass(frozen=True)
class MultiplyBlocks:
    """A tile sums its block in scratch memory, then finishes and stores it.

    The buffers are the rows, then for each branch: its panels, its output, what the arithmetic's
    correction reads, and the node's inputs.
    """

    arithmetic: Arithmetic
    epilogue: RowExpression
    # Buffers of a branch before the node's inputs, and in all.
    first_input: int
    branch_buffers: int

    def emit(self, k: TileCode) -> None:
        rows, columns, depth, panel_size, branches = k.integers(len(Problem._fields))
        block_rows, row_blocks, group_panels, groups, chunk = k.integers(len(Blocking._fields))
        left_offset, right_offset = IndexMap(k), IndexMap(k)
        which_rows, within = divmod(k.tile, branches * groups)
        branch, group = divmod(within, groups)
        batch, row_block = divmod(which_rows, row_blocks)
        buffers = branch * self.branch_buffers + 1

        width = panel_width(k.machine)
        first_row, first_column = row_block * block_rows, group * group_panels * width
        breadth = (columns - first_column).at_most(group_panels * width)
        weights = k.pointer_at(buffers, self.arithmetic.panels) + right_offset(batch)
        block = Block(
            left=k.pointer(self.arithmetic.sums) + (left_offset(batch) + first_row * depth),
            rows=(rows - first_row).at_most(block_rows),
            depth=depth,
            chunk=chunk,
            right=weights + group * group_panels * panel_size,
            panels=breadth.ceil_div(width),
            panel_size=panel_size,
            sums=k.thread_scratch(self.arithmetic.sums),
            stride=group_panels * width,
            has_new_rows=(k.previous_tile < 0)
            | (k.previous_tile // (branches * groups) != which_rows),
        )
        epilogue = self.epilogue.emit(k, buffers + self.first_input)
        self.add_up(k, block)

        output = k.pointer_at(buffers + 1, self.epilogue.expression.dtype)
        correct = self.arithmetic.correction(k, buffers + 2)
        # Two registers at a time let the long chains of an activation overlap.
        wide = 2 * k.lanes
        for row in k.range(block.rows):
            position = batch * rows + first_row + row
            finish, target = epilogue(position), output + position * columns
            source = block.sums + (row * block.stride - first_column)
            for column, lanes in k.vectors(first_column, first_column + breadth, wide):
                target.prefetch(column + _ROWS_AHEAD * columns, write=True)
                product = correct(source.load(column, wide), column, lanes)
                target.store(column, finish(column, lanes, product), lanes)

    def add_up(self, k: TileCode, block: Block) -> None:
        """Each register tile fetches its share of the weights that come next."""
        width, tallest = panel_width(k.machine), self.arithmetic.tallest
        share = k.index(width * block.right.dtype.itemsize).ceil_div(block.rows.ceil_div(tallest))
        for done in k.range(0, block.depth, block.chunk):
            steps = (block.depth - done).at_most(block.chunk)
            for panel in k.range(block.panels):
                weights = block.right + (panel * block.panel_size + done * width)
                coming, fetched = block.after(panel, 1, done, width).view("u1"), k.variable(0)
                for row, height in row_tiles(k, block.rows, tallest):
                    tile = self.arithmetic.tile(k, height)
                    target = block.sums + (row * block.stride + panel * width)
                    with k.when(done > 0):
                        tile.load(target, block.stride)
                    count = UNROLL if height < tallest - 1 else 2
                    prefetch = Prefetch(coming + fetched.value, share, count)
                    starts = [block.left + ((row + i) * block.depth + done) for i in range(height)]
                    tile.accumulate(starts, weights, steps, prefetch)
                    tile.store(target, block.stride)
                    fetched.value += share * steps
