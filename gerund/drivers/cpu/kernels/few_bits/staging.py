"""Brings the rows of a product into the form that its sums read, in whole blocks."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory
from gerund.drivers.cpu.dsl import Pointer, Val, reduce, select, shuffle
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.ops.block_quantization import LEAST_ROUNDED

# After a block's int8 come two float32: its scale, and the sum of the int8 times a factor.
TRAILER_BYTES = 8
_PIECE = 32


class StageArguments(Arguments):
    x: Memory
    staged: Memory
    rows: Integer
    per_tile: Integer
    depth: Integer
    blocks: Integer


@dataclass(frozen=True)
class PadRows:
    """As float32, with zeros after them."""

    source: DType
    block: int

    def emit(self, k: TileCode, a: StageArguments) -> None:
        padded = a.blocks * self.block
        for row in k.range(*k.part(a.rows, a.per_tile)):
            x, staged = a.x.of(self.source) + row * a.depth, a.staged.of(FLOAT32) + row * padded
            for i in k.range(a.depth & -k.lanes, padded, k.lanes):
                staged.store(i, k.zeros())
            for i, lanes in k.vectors(0, a.depth):
                staged.store(i, x.load(i, lanes))


@dataclass(frozen=True)
class RoundRows:
    """As int8 with a scale for each block. A NaN or Inf goes on in that scale."""

    source: DType
    block: int
    # Of the weights.
    bits: int
    sum_factor: int
    is_ragged: bool

    def emit(self, k: TileCode, a: StageArguments) -> None:
        for row in k.range(*k.part(a.rows, a.per_tile)):
            for block in k.range(a.blocks):
                first = block * self.block
                target = a.staged.of(np.int8) + (row * a.blocks + block) * (
                    self.block + TRAILER_BYTES
                )
                self._round(
                    k, a.x.of(self.source) + (row * a.depth + first), a.depth - first, target
                )

    def _round(self, k: TileCode, x: Pointer, available: Val, target: Pointer) -> None:
        piece = min(self.block, _PIECE)

        def pieces() -> Iterator[tuple[Val, Val]]:
            for i in k.range(0, self.block, piece):
                yield i, x.load(i, k.first(available - i, piece) if self.is_ragged else piece)

        # Magnitudes are ordered as their bits are, with NaN above all.
        largest, total = k.variable(k.zeros(piece, INT32)), k.variable(k.zeros(piece, INT32))
        for _, values in pieces():
            largest.value = largest.value.at_least(values.view(INT32) & 0x7FFFFFFF)
        peak = reduce(largest.value, Val.at_least).view(FLOAT32)
        inverse = select(peak >= LEAST_ROUNDED, 127 / peak, 0)
        for i, values in pieces():
            whole = (values * inverse).apply("roundeven").to(INT32)
            total.value += whole
            # The bounds change nothing finite, and let LLVM narrow with packing instructions.
            narrow = whole.at_least(-128).at_most(127).to(np.int8)
            target.store(i, shuffle(narrow, self._order(piece)))
        trailer = (target + self.block).view(FLOAT32)
        trailer[0] = peak / 127
        trailer[1] = (reduce(total.value, operator.add) * self.sum_factor).to(FLOAT32)

    def _order(self, count: int) -> list[int]:
        """One mask takes the same field from each byte of a word of weights. This matches it."""
        fields = 8 // self.bits
        positions = np.arange(count).reshape(-1, 4, fields).swapaxes(1, 2)
        return [int(position) for position in positions.flat]
