"""The blocked loop nest of a matrix product, and how it is cut into tiles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gerund.drivers.cpu.arguments import (
    Arguments,
    Integer,
    IntegerList,
    Items,
    ListOf,
    Memory,
    MemoryList,
    Ref,
    Untyped,
)
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, select
from gerund.drivers.cpu.kernel import Context, Function
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    LINE_BYTES,
    TILE_ROWS,
    UNROLL,
    Prefetch,
    RegisterTile,
    panel_width,
    row_tiles,
)
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.parts.row_operands import IndexMap, RowExpression, RowOperand
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.traced import least, may_hold, most, pick

# A single tile reads each weight once, so prefetching need run only this many steps ahead.
_STREAMED_CHUNK = 16
_GROUP_COLUMNS = 64
# Fewer steps of a vector than this are not worth a tile of their own.
_SMALLEST_TILE = 8192
_ROWS_AHEAD = 4
# The panels that a single row reads at a time, and the steps by which it prefetches them.
_STREAMS = 4
_STREAMS_AHEAD = 8


class Branch(Arguments):
    """One of the products that share their left operand."""

    panels: Memory
    output: Memory
    # What the arithmetic's correction reads.
    corrections: MemoryList
    epilogue: ListOf[RowOperand]


class ProductArguments(Arguments):
    """The integers are those of `Problem` and `Blocking`."""

    # The address of the function that sums a tile's block.
    add_up: Integer
    left: Memory
    branches: ListOf[Branch]
    # Where each matrix of the batch starts, in the rows and in the panels.
    left_offsets: IndexMap
    right_offsets: IndexMap
    rows: Integer
    columns: Integer
    depth: Integer
    panel_size: Integer
    block_rows: Integer
    row_blocks: Integer
    group_panels: Integer
    groups: Integer
    chunk: Integer
    # Where the areas that `add_up` works in start in a thread's scratch memory, in floats.
    areas: IntegerList


class Arithmetic(Protocol):
    """How sums are made. A step of depth is one 32-bit element of a row."""

    @property
    def sums(self) -> DType: ...

    @property
    def panels(self) -> DType: ...

    @property
    def tallest(self) -> int: ...

    def tile(self, k: TileCode, rows: int) -> RegisterTile: ...

    def correction(self, k: TileCode, sources: Items[Untyped]) -> Callable[[Val, Val, Lanes], Val]:
        """A function of (sums, column, lanes) that gives the product."""


class Problem(NamedTuple):
    """The sizes of one matrix of a batch."""

    rows: int
    columns: int
    depth: int
    # Elements from one panel to the next.
    panel_size: int
    branches: int


class Blocking(NamedTuple):
    """A tile is a block of rows by a group of panels of one branch."""

    block_rows: int
    row_blocks: int
    group_panels: int
    groups: int
    chunk: int

    def tiles(self, problem: Problem) -> int:
        return self.row_blocks * problem.branches * self.groups

    def sums_bytes(self, context: Context) -> int:
        return self.block_rows * self.group_panels * panel_width(context.machine) * 4


def product_arguments(
    add_up: Function[ProductArguments],
    problem: Problem,
    blocks: Blocking,
    left: Ref,
    branches: Sequence[Branch],
    offsets: tuple[IndexMap, IndexMap],
    areas: Sequence[int] = (),
) -> ProductArguments:
    return ProductArguments(
        add_up=add_up.address,
        left=left,
        branches=branches,
        left_offsets=offsets[0],
        right_offsets=offsets[1],
        rows=problem.rows,
        columns=problem.columns,
        depth=problem.depth,
        panel_size=problem.panel_size,
        areas=areas,
        **blocks._asdict(),
    )


def even_share(total: int, largest: int, multiple: int = 1) -> int:
    """The size of the fewest nearly equal parts, none much larger than `largest`."""
    parts = -(-total // largest)
    return -(-total // (parts * multiple)) * multiple


def chunk_bytes(machine: Machine) -> int:
    """A chunk of a panel stays in L1 while every row of a block passes over it."""
    return machine.l1_bytes * 3 // 4


def most_rows(machine: Machine) -> int:
    """Taller blocks stream the weights less often, but their rows must stay in L2."""
    return 96 if machine.l2_bytes < 1 << 20 else 192


def plan_blocks(context: Context, batch: int, problem: Problem) -> Blocking:
    rows, columns, depth, _, branches = problem
    width = panel_width(context.machine)
    panels = -(-columns // width)
    block_rows = even_share(rows, most_rows(context.machine))
    is_narrow = batch * branches * panels < 2 * context.threads
    if may_hold(is_narrow):
        lower = least(block_rows, even_share(rows, most(12, -(-rows // context.threads))))
        block_rows = pick(is_narrow, lower, block_rows)
    row_blocks = -(-rows // block_rows)

    # Wide groups read the rows less often; narrow ones balance the threads.
    stays_in_l2 = block_rows * depth * 4 <= context.machine.l2_bytes // 2
    widest = _GROUP_COLUMNS * pick(stays_in_l2, 1, 2) // width
    widest = pick(rows == 1, _STREAMS, widest)
    wanted = -(-4 * context.threads // (batch * row_blocks * branches))
    steps = most(block_rows, 4) * depth * (width // context.machine.lanes)
    group_panels = most(
        1, least(widest, panels // wanted), least(-(-_SMALLEST_TILE // steps), panels)
    )
    deepest = pick(rows > TILE_ROWS, chunk_bytes(context.machine) // (width * 4), _STREAMED_CHUNK)
    chunk = even_share(depth, deepest, UNROLL)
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
    # Where its results belong. Rows count through the batch.
    branch: Branch
    first_row: Val
    first_column: Val
    columns: Val

    def after(self, panel: Val, count: int, done: Val, width: int) -> Pointer:
        """Where the weights go on after this chunk of `count` panels from `panel`."""
        next_chunk = done + self.chunk
        wrapped = select(next_chunk < self.depth, next_chunk * width, self.panels * self.panel_size)
        beside = (panel + count) * self.panel_size + done * width
        return self.right + select(panel + count < self.panels, beside, wrapped)


def find_block(k: TileCode, a: ProductArguments, sums: DType, panels: DType) -> Block:
    """This tile's. The left operand has the type of the sums."""
    tiles_per_block = a.branches.count * a.groups
    which_rows, within = divmod(k.tile, tiles_per_block)
    which_branch, group = divmod(within, a.groups)
    batch, row_block = divmod(which_rows, a.row_blocks)
    branch = a.branches[which_branch]

    width = panel_width(k.machine)
    first_row, first_column = row_block * a.block_rows, group * a.group_panels * width
    columns = (a.columns - first_column).at_most(a.group_panels * width)
    weights = branch.panels.of(panels) + a.right_offsets.offset(k, batch)
    left = a.left.of(sums) + a.left_offsets.offset(k, batch)
    return Block(
        left=left + first_row * a.depth,
        rows=(a.rows - first_row).at_most(a.block_rows),
        depth=a.depth,
        chunk=a.chunk,
        right=weights + group * a.group_panels * a.panel_size,
        panels=columns.ceil_div(width),
        panel_size=a.panel_size,
        sums=k.thread_scratch(sums),
        stride=a.group_panels * width,
        has_new_rows=(k.previous_tile < 0) | (k.previous_tile // tiles_per_block != which_rows),
        branch=branch,
        first_row=batch * a.rows + first_row,
        first_column=first_column,
        columns=columns,
    )


@dataclass(frozen=True)
class FinishBlocks:
    """A tile has its block summed in scratch memory, then finishes and stores it.

    The sums are a function of their own, which products with different epilogues share.
    """

    arithmetic: Arithmetic
    epilogue: RowExpression

    def emit(self, k: TileCode, a: ProductArguments) -> None:
        k.run_first(a.add_up)
        block = find_block(k, a, self.arithmetic.sums, self.arithmetic.panels)
        epilogue, first = self.epilogue.emit(k, block.branch.epilogue), block.first_column
        output = block.branch.output.of(self.epilogue.expression.dtype)
        correct = self.arithmetic.correction(k, block.branch.corrections)
        # Two registers at a time let the long chains of an activation overlap.
        wide = 2 * k.lanes
        for row in k.range(block.rows):
            position = block.first_row + row
            finish, target = epilogue(position), output + position * a.columns
            source = block.sums + (row * block.stride - first)
            for column, lanes in k.vectors(first, first + block.columns, wide):
                target.prefetch(column + _ROWS_AHEAD * a.columns, write=True)
                product = correct(source.load(column, wide), column, lanes)
                target.store(column, finish(column, lanes, product), lanes)


@dataclass(frozen=True)
class MultiplyBlocks:
    """Sums a tile's block for `FinishBlocks`."""

    arithmetic: Arithmetic

    def emit(self, k: TileCode, a: ProductArguments) -> None:
        block = find_block(k, a, self.arithmetic.sums, self.arithmetic.panels)
        with k.when((block.rows == 1) & (block.panels > 1)):
            self._add_up_row(k, block)
        with k.otherwise():
            self._add_up_tiles(k, block)

    def _add_up_row(self, k: TileCode, block: Block) -> None:
        """Reads several panels abreast, since memory gives more to several streams than to one.

        Each sum is added up in the same order as in a tile, and so has the same bits.
        """
        width = panel_width(k.machine)
        for first in k.range(0, block.panels, _STREAMS):
            panels = [(first + i).at_most(block.panels - 1) for i in range(_STREAMS)]
            tiles = [self.arithmetic.tile(k, 1) for _ in panels]
            to_next_panels = _STREAMS * block.panel_size - block.depth * width
            for i in k.range(block.depth):
                wrap = select(i + _STREAMS_AHEAD < block.depth, 0, to_next_panels)
                for panel, tile in zip(panels, tiles, strict=True):
                    at = block.right + (panel * block.panel_size + i * width)
                    for line in range(0, width, LINE_BYTES // at.dtype.itemsize):
                        (at + wrap).prefetch(_STREAMS_AHEAD * width + line)
                    right = [at.load(lane, k.lanes) for lane in range(0, width, k.lanes)]
                    tile.update((block.left + i).__getitem__, right)
            for panel, tile in zip(panels, tiles, strict=True):
                tile.store(block.sums + panel * width, 0)

    def _add_up_tiles(self, k: TileCode, block: Block) -> None:
        """Each register tile fetches its share of the weights that come next."""
        width, tallest = panel_width(k.machine), self.arithmetic.tallest
        share = k.index(width * block.right.dtype.itemsize).ceil_div(block.rows.ceil_div(tallest))
        lines = -(-width * block.right.dtype.itemsize // LINE_BYTES)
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
                    count = lines * (UNROLL if height < tallest - 1 else 2)
                    prefetch = Prefetch(coming + fetched.value, share, count)
                    starts = [block.left + ((row + i) * block.depth + done) for i in range(height)]
                    tile.accumulate(starts, weights, steps, prefetch)
                    tile.store(target, block.stride)
                    fetched.value += share * steps
