"""MatMulNBits with constant weights, which stay packed."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes, thread_areas
from gerund.drivers.cpu.kernels.few_bits.panels import STREAMS, VECTORS, Panels
from gerund.drivers.cpu.kernels.few_bits.staging import PadRows, RoundRows, StageArguments
from gerund.drivers.cpu.kernels.few_bits.sums import ByteSums, FloatSums, Records, Sums
from gerund.drivers.cpu.kernels.matmul.blocks import even_share
from gerund.drivers.cpu.kernels.matmul.microkernel import pinned
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import (
    SINGLE_OR_HALF,
    RowExpression,
    RowOperand,
    is_row_major,
)
from gerund.drivers.cpu.spec import Spec
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, Node
from gerund.graph.dtypes import FLOAT32
from gerund.graph.traced import least, most, pick
from gerund.lower.forms import FewBitProduct
from gerund.ops.block_quantization import LARGEST_ROUNDED_BLOCK
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"MatMulNBits"})

# The most rows of a register tile that reads packed records.
_PACKED_ROWS = 4
# Of a tile of a long prompt.
_FEWEST_ROWS, _MOST_ROWS = 48, 128
_MOST_SUMS = 8192
_TILES_PER_THREAD = 6
# Fewer products than this are not worth a tile of their own.
_SMALLEST_TILE = 1 << 15
# In bytes, for a tile that passes over its records only once. They are fetched into L2: L1 has too
# few misses in flight for the lines of a whole record.
_STREAM_AHEAD = 2048
_LINE = 64


class ProductArguments(Arguments):
    """A tile is `block_rows` rows by `group_columns` columns of the output."""

    staged: Memory
    records: Memory
    output: Memory
    gate: ListOf[RowOperand]
    epilogue: ListOf[RowOperand]
    rows: Integer
    columns: Integer
    blocks: Integer
    stream_bytes: Integer
    block_rows: Integer
    group_columns: Integer
    groups: Integer
    # The records of a panel that all rows pass over before the next.
    chunk: Integer
    # In floats from the start of the thread's scratch memory.
    sums_start: Integer


class _Chunk(NamedTuple):
    """Some blocks of the panel whose first record has the number `base`."""

    base: Val
    first: Val
    stop: Val


class _Tile:
    """Writes the passes of a tile's rows over its panels."""

    def __init__(self, k: TileCode, method: Sums, a: ProductArguments, first_row: Val) -> None:
        self._k, self._method, self._a = k, method, a
        self.rows = (a.rows - first_row).at_most(a.block_rows)
        self._stride = a.blocks * method.staged_bytes
        self._staged = a.staged.of(np.uint8) + first_row * self._stride
        self._widens = self.rows >= method.rows_to_widen
        passes = self.rows.ceil_div(select(self._widens, k.index(method.tallest), _PACKED_ROWS))
        # Each pass over a widened chunk prefetches its share of every record of the next one.
        size = method.panels.record_bytes
        self._share = k.index(size).ceil_div(passes)
        self._distance = select(passes > 1, a.chunk.ceil_div(STREAMS) * size, _STREAM_AHEAD)

    def start_streams(self, panel: Val) -> None:
        """Prefetch what lies before the passes' own prefetches, all at once."""
        a, panels = self._a, self._method.panels
        for offset in self._k.range(0, _STREAM_AHEAD, _LINE):
            for stream in range(STREAMS):
                record = panels.record(
                    a.records.of(np.uint8), a.stream_bytes, panel * a.blocks + stream
                )
                record.prefetch(offset, locality=2)

    def add_up(self, panel: Val, sums: Pointer) -> None:
        k, method, a = self._k, self._method, self._a
        for row in k.range(self.rows):
            sums.store(row * method.panels.width, k.zeros(method.panels.width))
        for first in k.range(0, a.blocks, a.chunk):
            chunk = _Chunk(panel * a.blocks, first, (first + a.chunk).at_most(a.blocks))
            with k.when(self._widens):
                for block in k.range(first, chunk.stop):
                    method.widen(k, self._packed(chunk, block), self._widened(chunk, block))
                self._passes(chunk, sums, True)
            with k.otherwise():
                self._passes(chunk, sums, False)

    def _passes(self, chunk: _Chunk, sums: Pointer, widened: bool) -> None:
        k, method = self._k, self._method
        done, ahead = k.variable(0), k.variable(self._distance)
        tallest = method.tallest if widened else _PACKED_ROWS
        for height in (tallest, *(h for h in (4, 2, 1) if h < tallest)):
            for row in k.range(done.value, self.rows - height + 1, height):
                starts = [self._staged + (row + i) * self._stride for i in range(height)]
                starts = [Pointer.at(pinned(start.address), np.uint8) for start in starts]
                records = self._records(chunk, ahead.value, widened)
                method.add(k, starts, records, sums + row * method.panels.width, widened)
                done.value, ahead.value = row + height, ahead.value + self._share

    def _records(self, chunk: _Chunk, ahead: Val, widened: bool) -> Records:
        method, size = self._method, self._method.panels.record_bytes
        fewest_passes = -(-method.rows_to_widen // method.tallest) if widened else 1
        prefetches = -(-size // (_LINE * fewest_passes))
        # The few passes over packed records each prefetch all: constant offsets need no registers.
        step = self._share.ceil_div(prefetches) if widened else size // prefetches
        ahead = ahead if widened else self._distance
        for block in self._k.range(chunk.first, chunk.stop):
            record = Pointer.at(pinned(self._packed(chunk, block).address), np.uint8)
            for line in range(prefetches):
                (record + ahead).prefetch(line * step, locality=2)
            source = self._widened(chunk, block) if widened else record
            yield source, block * self._method.staged_bytes

    def _packed(self, chunk: _Chunk, block: Val) -> Pointer:
        first = self._a.records.of(np.uint8)
        return self._method.panels.record(first, self._a.stream_bytes, chunk.base + block)

    def _widened(self, chunk: _Chunk, block: Val) -> Pointer:
        return self._k.thread_scratch(np.uint8) + (block - chunk.first) * self._method.widened_bytes


@dataclass(frozen=True)
class MultiplyPanels:
    """A tile sums its panels in scratch memory, then finishes and stores them."""

    method: Sums
    gate: RowExpression | None
    epilogue: RowExpression

    def emit(self, k: TileCode, a: ProductArguments) -> None:
        width, matrices = self.method.panels.width, 2 if self.gate else 1
        row_block, group = divmod(k.tile, a.groups)
        first_row, first_column = row_block * a.block_rows, group * a.group_columns
        breadth = (a.columns - first_column).at_most(a.group_columns)
        tile, sums = _Tile(k, self.method, a, first_row), k.thread_scratch(FLOAT32) + a.sums_start
        rows, first_panel = tile.rows, first_column // width * matrices
        with k.when((k.previous_tile < 0) | (k.previous_tile != k.tile - 1)):
            tile.start_streams(first_panel)
        for panel in k.range(breadth.ceil_div(width) * matrices):
            tile.add_up(first_panel + panel, sums + panel * rows * width)

        epilogue = self.epilogue.emit(k, a.epilogue)
        gate = self.gate.emit(k, a.gate) if self.gate else None
        output = a.output.of(self.epilogue.expression.dtype)
        for row in k.range(rows):
            position = first_row + row
            finish, activate = epilogue(position), gate(position) if gate else None
            for column, lanes in k.vectors(first_column, first_column + breadth, width):
                source = sums + ((column - first_column) * matrices * rows + row * width)
                product = source.load(0, width)
                if activate:
                    product = activate(column, lanes, product) * source.load(rows * width, width)
                output.store(position * a.columns + column, finish(column, lanes, product), lanes)


class FewBitMatMul:
    name = "few_bit_matmul"

    def __init__(self, node: Node, form: FewBitProduct, context: Context) -> None:
        self._context, self._matrix = context, form.matrix
        machine, matrix, source = context.machine, form.matrix, dtype_of(node)
        block = min(matrix.block_size, LARGEST_ROUNDED_BLOCK)
        zeros = dtype_of(node, form.weights[0][2]) if len(form.weights[0]) > 2 else None
        panels = Panels(VECTORS * machine.lanes, matrix.bits, block, form.scales, zeros)
        operands = [[_constant(node, position) for position in each] for each in form.weights]
        sources = [array for each in operands for array in each]
        pack = partial(panels.pack, matrix, operands)
        self._records = context.pack(("few bits", panels, matrix), sources, pack)

        method: Sums = FloatSums(panels)
        is_ragged = bool(matrix.depth % block)
        stage: Spec[StageArguments] | None = None
        if form.rounds_rows:
            method = by_bytes = ByteSums.on(machine, panels)
            stage = RoundRows(source, block, matrix.bits, by_bytes.sum_factor, is_ragged)
        elif is_ragged or source != FLOAT32:
            stage = PadRows(source, block)
        gate = RowExpression.of(form.gate, node) if form.gate else None
        self._spec = MultiplyPanels(method, gate, RowExpression.of(form.epilogue, node))
        self._stage = context.compile(stage) if stage else None
        self._multiply = context.compile(self._spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        a, output, spec = inputs[0], outputs[0], self._spec
        assert a is not None and output is not None
        rows, depth, columns = math.prod(a[:-1]), self._matrix.depth, self._matrix.width
        if math.prod(output) != rows * columns or output[-1] != columns:
            return None
        gate = spec.gate.bind(inputs, output, columns) if spec.gate else []
        epilogue = spec.epilogue.bind(inputs, output, columns)
        if gate is None or epilogue is None:
            return None
        method, width = spec.method, spec.method.panels.width
        panels, blocks = -(-columns // width), -(-depth // method.panels.block)
        matrices = 2 if spec.gate else 1
        row_bytes = blocks * method.staged_bytes
        tiles, per_tile = self._context.split(rows, 2 * depth)
        staging = StageArguments(
            x=Ref.input(0),
            staged=Ref.scratch(),
            rows=rows,
            per_tile=per_tile,
            depth=depth,
            blocks=blocks,
        )
        block_rows, group, chunk = self._blocking(rows, panels, matrices, blocks)
        row_blocks, groups = -(-rows // block_rows), -(-panels // group)
        starts, thread_bytes = thread_areas(
            widened=chunk * method.widened_bytes // 4, sums=group * matrices * block_rows * width
        )
        product = ProductArguments(
            staged=Ref.scratch() if self._stage else Ref.input(0),
            records=Ref.packed(self._records),
            output=Ref.output(),
            gate=gate,
            epilogue=epilogue,
            rows=rows,
            columns=columns,
            blocks=blocks,
            stream_bytes=self._records[0].nbytes,
            block_rows=block_rows,
            group_columns=group * width,
            groups=groups,
            chunk=pick(rows > 1, chunk, blocks),
            sums_start=starts["sums"],
        )
        multiply = self._multiply.phase(row_blocks * groups, product)
        if not self._stage:
            return CpuLaunch([multiply], thread_bytes=thread_bytes)
        phases = [self._stage.phase(tiles, staging), multiply]
        return CpuLaunch(phases, rows * row_bytes, thread_bytes)

    def _blocking(self, rows: int, panels: int, matrices: int, blocks: int) -> tuple[int, int, int]:
        """The rows and the panels of a tile, and the records of a chunk.

        A widened chunk stays in L1 while all the tile's rows pass over it, and they stay in L2.
        """
        machine, method = self._context.machine, self._spec.method
        resident = machine.l2_bytes * 3 // 8 // (blocks * method.staged_bytes)
        highest = min(max(resident, _FEWEST_ROWS), _MOST_ROWS)
        block_rows = least(rows, even_share(rows, highest, method.tallest))
        wanted = -(-_TILES_PER_THREAD * self._context.threads // -(-rows // block_rows))
        panel_sums = matrices * block_rows * method.panels.width
        group = least(panels // wanted, _MOST_SUMS // panel_sums)
        group = most(group, -(-_SMALLEST_TILE // (panel_sums * self._matrix.depth)))
        chunk = even_share(blocks, max(1, machine.l1_bytes // 2 // method.widened_bytes))
        return block_rows, group, chunk


def _constant(node: Node, position: int) -> Array:
    array = node.input(position).constant
    assert array is not None
    return array


def supports(node: Node) -> bool:
    form = node.form
    return (
        isinstance(form, FewBitProduct)
        and dtype_of(node) in SINGLE_OR_HALF
        and all(map(supports_expression, filter(None, (form.gate, form.epilogue))))
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> FewBitMatMul:
    assert isinstance(node.form, FewBitProduct)
    return FewBitMatMul(node, node.form, context)
