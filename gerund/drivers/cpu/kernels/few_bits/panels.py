"""How the weights of a product lie in memory, and how a kernel reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import Code, Pointer, Val
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT64
from gerund.ops.block_quantization import PackedMatrix, block_zero_points

# The vectors across a panel.
VECTORS = 2
# Records are dealt to this many places in turn. A core's prefetcher runs only so far ahead of each
# stream, so one stream alone gets about two thirds of the memory rate.
STREAMS = 4


@dataclass(frozen=True)
class Panels:
    """A panel is `width` columns, as one record for each block of depth.

    A record has the block's 32-bit words as the model packed them, then its scales, then any zero
    points. Each of those is a row with an element for every column: a lane is a column, and no sum
    ever crosses lanes.
    """

    width: int
    bits: int
    block: int
    scales: DType
    # None if every zero point is the middle of the range.
    zeros: DType | None

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def words(self) -> int:
        return self.block * self.bits // 32

    @property
    def scales_start(self) -> int:
        return 4 * self.words * self.width

    @property
    def zeros_start(self) -> int:
        return self.scales_start + self.scales.itemsize * self.width

    @property
    def record_bytes(self) -> int:
        return self.zeros_start + (0 if self.zeros is None else self.zeros.itemsize * self.width)

    def load_words(self, k: Code, record: Pointer, word: int | Val) -> list[Val]:
        return load_row(k, record.view(np.uint32) + word * self.width)

    def load_scales(self, k: Code, record: Pointer) -> list[Val]:
        return load_row(k, (record + self.scales_start).view(self.scales))

    def load_zeros(self, k: Code, record: Pointer) -> list[Val]:
        """As float32. Empty if the records have none."""
        if self.zeros is None:
            return []
        stored = load_row(k, (record + self.zeros_start).view(self.zeros))
        return [zeros.to(FLOAT32) for zeros in stored]

    def pack(self, matrix: PackedMatrix, operands: Sequence[Sequence[Array]]) -> Array:
        """As [stream, record, byte].

        Each of `operands` is weights, scales and perhaps zero points. Their panels alternate.
        """
        panels, blocks = -(-matrix.width // self.width), -(-matrix.depth // self.block)
        count = panels * len(operands) * blocks
        padded = np.zeros((count + -count % STREAMS, self.record_bytes), np.uint8)
        records = padded[:count].reshape(panels, len(operands), blocks, -1)

        def put(number: int, start: int, dtype: DType, by_column: Array) -> None:
            rows = by_column.shape[2]
            part = records[:, number, :, start : start + rows * self.width * dtype.itemsize]
            target = part.view(dtype).reshape(panels, blocks, rows, self.width)
            whole = by_column[:, :blocks]
            if missing := -matrix.width % self.width:
                whole = np.pad(whole, ((0, missing), (0, 0), (0, 0)))
            target[...] = whole.reshape(panels, self.width, blocks, rows).transpose(0, 2, 3, 1)

        def for_each_record(numbers: Array) -> Array:
            by_block = numbers.reshape(matrix.width, matrix.blocks, 1)
            return by_block.repeat(matrix.block_size // self.block, 1)

        for number, (weights, scales, *zeros) in enumerate(operands):
            words = weights.ravel().view(np.uint32).reshape(matrix.width, -1, self.words)
            put(number, 0, words.dtype, words)
            put(number, self.scales_start, self.scales, for_each_record(scales))
            if self.zeros is not None:
                points = block_zero_points(matrix, *zeros)
                put(number, self.zeros_start, self.zeros, for_each_record(points))
        return padded.reshape(-1, STREAMS, self.record_bytes).swapaxes(0, 1)

    def record(self, first: Pointer, stream_bytes: Val, number: Val) -> Pointer:
        place, stream = divmod(number.to(np.uint64), STREAMS)
        return first + stream.to(INT64) * stream_bytes + place * self.record_bytes


def load_row(k: Code, start: Pointer) -> list[Val]:
    """An element for each column of a panel."""
    return [start.load(vector * k.lanes, k.lanes) for vector in range(VECTORS)]


def store_row(k: Code, start: Pointer, vectors: Sequence[Val]) -> None:
    for vector, value in enumerate(vectors):
        start.store(vector * k.lanes, value)
