"""GatherBlockQuantized for a table of rows, as embeddings are. Only the wanted rows are widened."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, select, shuffle
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, INT32, INT64
from gerund.lower.expression import Check, check_for
from gerund.ops.block_quantization import packed_table
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"GatherBlockQuantized"})

# The smallest block, so these many numbers share a scale.
_PIECE = 16


class TableArguments(Arguments):
    data: Memory
    indices: Memory
    scales: Memory
    zeros: Memory
    output: Memory
    # A row is the last axis. An index picks `rows_per_entry` of them, from `entries` such sets.
    rows: Integer
    per_tile: Integer
    entries: Integer
    rows_per_entry: Integer
    length: Integer
    block: Integer


@dataclass(frozen=True)
class WidenRows:
    index: DType
    real: DType
    bits: int
    per_byte: int
    is_signed: bool
    # None if the zero points are given.
    zero: int | None
    check: Check

    def emit(self, k: TileCode, a: TableArguments) -> None:
        blocks = a.length.ceil_div(a.block)
        for position in k.range(*k.part(a.rows, a.per_tile)):
            pick, within = divmod(position, a.rows_per_entry)
            given = a.indices.of(self.index)[pick].to(INT64)
            entry = select(given < 0, given + a.entries, given)
            target = a.output.of(self.real) + position * a.length
            with k.when((entry >= 0) & (entry < a.entries), likely=True):
                row = entry * a.rows_per_entry + within
                data = a.data.of(np.uint8) + row * (a.length // self.per_byte)
                zeros = a.zeros.of(np.uint8) + row * blocks.ceil_div(self.per_byte)
                for i, lanes in k.vectors(0, a.length, _PIECE):
                    block, count = i // a.block, _PIECE // self.per_byte
                    some = k.first((a.length - i) // self.per_byte, count)
                    stored = data.load(
                        i // self.per_byte, count if isinstance(lanes, int) else some
                    )
                    spread = shuffle(stored, (lane // self.per_byte for lane in range(_PIECE)))
                    steps = self._field(spread, k.vector(range(_PIECE))) - self._zero(
                        k, zeros, block
                    )
                    reals = steps.to(FLOAT32) * a.scales.of(self.real)[row * blocks + block]
                    if self.check is Check.NONE:
                        target.store(i, reals, lanes)
                    else:
                        k.store_noted(target, i, reals, lanes, masked=self.check is Check.MASKED)
            with k.otherwise():
                for i, lanes in k.vectors(0, a.length):
                    target.store(i, 0, lanes)

    def _zero(self, k: TileCode, zeros: Pointer, block: Val) -> Val:
        if self.zero is not None:
            return k.constant(self.zero, INT32)
        return self._field(zeros[block // self.per_byte], block.to(INT32))

    def _field(self, stored: Val, position: Val) -> Val:
        """The number at that position of a row, from the byte that holds it."""
        top = stored.to(INT32) << 32 - (position % self.per_byte + 1) * self.bits
        return (top.to(INT32 if self.is_signed else np.uint32) >> 32 - self.bits).to(INT32)


class FewBitGather:
    name = "few_bit_gather"

    def __init__(self, node: Node, context: Context) -> None:
        self._context, self._table = context, packed_table(node, node.input(0).rank or 0)
        is_bytes = dtype_of(node) == np.uint8
        bits = 8 // self._table.per_element if is_bytes else 4
        zero = None if node.optional_input(3) else is_bytes << bits - 1
        self._zeros = Ref.input(3) if zero is None else Ref.null()
        spec = WidenRows(
            index=dtype_of(node, 1),
            real=dtype_of(node, 2),
            bits=bits,
            per_byte=self._table.per_element,
            is_signed=dtype_of(node).name == "int4",
            zero=zero,
            check=check_for(node.output),
        )
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        data, output = inputs[0], outputs[0]
        assert data is not None and output is not None
        rows = math.prod(output[:-1])
        tiles, per_tile = self._context.split(rows, 4 * output[-1])
        arguments = TableArguments(
            data=Ref.input(0),
            indices=Ref.input(1),
            scales=Ref.input(2),
            zeros=self._zeros,
            output=Ref.output(),
            rows=rows,
            per_tile=per_tile,
            entries=data[0],
            rows_per_entry=math.prod(data[1:-1]),
            length=output[-1],
            block=self._table.block_size,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    if node.op_type not in OP_TYPES or node.domain != "com.microsoft":
        return False
    rank = node.input(0).rank or 0
    return (
        rank > 1
        and dtype_of(node).name in ("uint8", "int4", "uint4")
        and dtype_of(node, 2) in SINGLE_OR_HALF
        and packed_table(node, rank)[:2] == (0, rank - 1)
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> FewBitGather:
    return FewBitGather(node, context)
