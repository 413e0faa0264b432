"""The blocked loop nest of a matrix product, and how it is cut into tiles."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, select
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.microkernel import (
    UNROLL,
    Prefetch,
    RegisterTile,
    panel_width,
    row_tiles,
)
from gerund.drivers.cpu.kernels.row_operands import IndexMap, RowExpression
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType

# A chunk of a panel stays in L1 while every row of a block passes over it.
_CHUNK_BYTES = 24 << 10
_MOST_ROWS = 132
# The rows of a block stay in L2 from one panel to the next if they take no more than this.
_RESIDENT_BYTES = 256 << 10
# Fewer steps of a vector than this are not worth a tile of their own.
_SMALLEST_TILE = 8192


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


class Blocking(NamedTuple):
    """The first integers of `MultiplyBlocks`."""

    rows: int
    columns: int
    depth: int
    # Elements from one panel to the next.
    panel_size: int
    branches: int
    block_rows: int
    row_blocks: int
    group_panels: int
    groups: int
    chunk: int

    @property
    def tiles(self) -> int:
        """For each matrix of a batch."""
        return self.row_blocks * self.branches * self.groups


def plan_blocks(
    context: Context,
    batch: int,
    rows: int,
    columns: int,
    depth: int,
    panel_size: int,
    branches: int,
) -> Blocking:
    width = panel_width(context.machine)
    panels = -(-columns // width)
    row_blocks = -(-rows // int(os.environ.get("MR", _MOST_ROWS)))
    if batch * row_blocks * branches * panels < 2 * context.threads:
        row_blocks = max(row_blocks, min(context.threads, rows // 12))
    block_rows = -(-rows // row_blocks)
    row_blocks = -(-rows // block_rows)

    chunks = -(-depth * width * 4 // int(os.environ.get("CH", _CHUNK_BYTES)))
    chunk = -(-depth // (chunks * UNROLL)) * UNROLL
    # Wide groups read the rows less often; narrow ones balance the threads.
    widest = (64 if block_rows * depth * 4 <= _RESIDENT_BYTES else 128) // width
    widest = int(os.environ.get("GW", widest))
    wanted = -(-4 * context.threads // (batch * row_blocks * branches))
    steps = max(block_rows, 4) * depth * (width // context.machine.lanes)
    group_panels = max(1, min(widest, panels // wanted), min(-(-_SMALLEST_TILE // steps), panels))
    groups = -(-panels // group_panels)
    return Blocking(
        rows, columns, depth, panel_size, branches, block_rows, row_blocks, group_panels, groups,
        chunk,
    )  # fmt: skip


def block_bytes(context: Context, blocking: Blocking) -> int:
    """The scratch memory of a thread."""
    return blocking.block_rows * blocking.group_panels * panel_width(context.machine) * 4


@dataclass(frozen=True)
class MultiplyBlocks:
    """A tile sums a block of rows by a group of panels in scratch, then finishes and stores it.

    The buffers are the rows, then for each branch: its panels, its output, what the arithmetic's
    correction reads, and the node's inputs.
    """

    arithmetic: Arithmetic
    epilogue: RowExpression
    # Buffers of a branch before the node's inputs, and in all.
    first_input: int
    branch_buffers: int

    def emit(self, k: TileCode) -> None:
        (
            rows, columns, depth, panel_size, branches, block_rows, row_blocks, group_panels,
            groups, chunk,
        ) = k.integers(len(Blocking._fields))  # fmt: skip
        left_offset, right_offset = IndexMap(k), IndexMap(k)
        rest, group = divmod(k.tile, groups)
        rest, branch = divmod(rest, branches)
        batch, row_block = divmod(rest, row_blocks)
        buffers = branch * self.branch_buffers + 1

        width = panel_width(k.machine)
        first_row, first_column = row_block * block_rows, group * group_panels * width
        height = (rows - first_row).at_most(block_rows)
        breadth = (columns - first_column).at_most(group_panels * width)
        left = k.pointer(self.arithmetic.sums) + (left_offset(batch) + first_row * depth)
        right = k.pointer_at(buffers, self.arithmetic.panels) + right_offset(batch)
        right += group * group_panels * panel_size
        sums, stride = k.thread_scratch(self.arithmetic.sums), group_panels * width
        panels = breadth.ceil_div(width)

        for done in k.range(0, depth, chunk):
            steps = (depth - done).at_most(chunk)
            for panel in k.range(panels):
                here = panel * panel_size + done * width
                wrapped = select(done + chunk < depth, (done + chunk) * width, panels * panel_size)
                ahead = select(panel + 1 < panels, here + panel_size, wrapped)
                self._multiply(
                    k, left + done, depth, height, right + here, right + ahead, steps,
                    sums + panel * width, stride, done > 0,
                )  # fmt: skip

        output = k.pointer_at(buffers + 1, self.epilogue.expression.dtype)
        correct = self.arithmetic.correction(k, buffers + 2)
        epilogue = self.epilogue.emit(k, buffers + self.first_input)
        for row in k.range(height):
            position = batch * rows + first_row + row
            finish, target = epilogue(position), output + position * columns
            source = sums + (row * stride - first_column)
            for column, lanes in k.vectors(first_column, first_column + breadth):
                product = correct(source.load(column, k.lanes), column, lanes)
                target.store(column, finish(column, lanes, product), lanes)

    def _multiply(
        self,
        k: TileCode,
        left: Pointer,
        left_stride: Val,
        rows: Val,
        panel: Pointer,
        next_panel: Pointer,
        steps: Val,
        sums: Pointer,
        sums_stride: Val,
        resume: Val,
    ) -> None:
        """One chunk of one panel. Each register tile fetches its share of the next chunk."""
        tallest = self.arithmetic.tallest
        step_bytes = k.index(panel_width(k.machine) * panel.dtype.itemsize)
        share = step_bytes.ceil_div(rows.ceil_div(tallest))
        fetched = k.variable(0)
        for row, height in row_tiles(k, rows, tallest):
            tile, target = self.arithmetic.tile(k, height), sums + row * sums_stride
            with k.when(resume):
                tile.load(target, sums_stride)
            start = next_panel.view("u1") + fetched.value
            prefetch = Prefetch(start, share, UNROLL if height <= tallest // 2 else 2)
            starts = [left + (row + offset) * left_stride for offset in range(height)]
            tile.accumulate(starts, panel, steps, prefetch)
            tile.store(target, sums_stride)
            fetched.value += share * steps
