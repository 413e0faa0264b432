"""The register tiles that add some rows times a run of a panel's records to float32 sums.

Each sum takes its blocks in order, by the same operations whatever the tile's height and whether
or not the weights were widened first. So a row's result never depends on the other rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Protocol

import numpy as np

from gerund.drivers.cpu.dsl import Code, Pointer, Val, Variable, fma
from gerund.drivers.cpu.kernels.few_bits.panels import VECTORS, Panels, load_row, store_row
from gerund.drivers.cpu.kernels.few_bits.staging import TRAILER_BYTES
from gerund.drivers.cpu.kernels.matmul.integer_dots import PAIR_SUMS, Dot, byte_dot
from gerund.drivers.cpu.kernels.matmul.microkernel import TILE_ROWS, RegisterTile, pinned
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import FLOAT32, INT32

# A step is four weights of each column. Eight steps of two products of 15 and 127 fit an int16.
_RUN_STEPS = 8

# Each record's address, and where the rows have its block.
Records = Iterator[tuple[Pointer, Val]]


class Sums(Protocol):
    @property
    def panels(self) -> Panels: ...

    @property
    def staged_bytes(self) -> int:
        """Of one block of one row."""

    @property
    def widened_bytes(self) -> int:
        """Of one record."""

    @property
    def tallest(self) -> int:
        """The most rows of a tile that reads widened records."""

    @property
    def rows_to_widen(self) -> int:
        """From this many rows up, it pays to widen the records first."""

    def widen(self, k: Code, record: Pointer, target: Pointer) -> None:
        """Do once, for many rows, what every tile would do to the weights."""

    def add(
        self, k: Code, rows: Sequence[Pointer], records: Records, sums: Pointer, widened: bool
    ) -> None:
        """`sums` is a dense [rows, width]."""


@dataclass(frozen=True)
class FloatSums:
    panels: Panels
    tallest: int = TILE_ROWS
    rows_to_widen: int = 5

    @property
    def staged_bytes(self) -> int:
        return 4 * self.panels.block

    @property
    def widened_bytes(self) -> int:
        return 4 * self.panels.block * self.panels.width

    def widen(self, k: Code, record: Pointer, target: Pointer) -> None:
        for depth, weights in self._weights(k, record):
            store_row(k, target.view(FLOAT32) + depth * self.panels.width, weights)

    def add(
        self, k: Code, rows: Sequence[Pointer], records: Records, sums: Pointer, widened: bool
    ) -> None:
        tile = RegisterTile(k, len(rows), VECTORS)
        tile.load(sums, self.panels.width)
        for record, offset in records:
            starts = [(row + offset).view(FLOAT32) for row in rows]
            if widened:
                tile.accumulate(starts, record.view(FLOAT32), self.panels.block)
            else:
                for depth, weights in self._weights(k, record):
                    tile.update([start[depth] for start in starts].__getitem__, weights)
        tile.store(sums, self.panels.width)

    def _weights(self, k: Code, record: Pointer) -> Iterator[tuple[Val, list[Val]]]:
        """The exact real weights at each depth of a block."""
        panels, per_word = self.panels, 32 // self.panels.bits
        scales, zeros = panels.load_scales(k, record), panels.load_zeros(k, record)

        def real(vector: int, whole: Val) -> Val:
            number, scale = (whole & (1 << panels.bits) - 1).to(INT32).to(FLOAT32), scales[vector]
            if zeros:
                return (number - zeros[vector]) * scale
            if k.machine.has("fma") or not k.machine.is_x86:
                return fma(number, scale, scale * -panels.middle)
            return (number - panels.middle) * scale

        for word in k.range(panels.words):
            words = panels.load_words(k, record, word)
            for field in range(per_word):
                reals = [real(v, bits >> field * panels.bits) for v, bits in enumerate(words)]
                yield word * per_word + field, reals


@dataclass(frozen=True)
class ByteSums:
    """Exact integer sums over each block of rows that were rounded to int8."""

    panels: Panels
    tallest: int
    # None on a processor that cannot multiply bytes.
    dot: Dot | None

    @staticmethod
    def on(machine: Machine, panels: Panels) -> "ByteSums":
        return ByteSums(panels, machine.registers // 4, byte_dot(machine))

    @property
    def _shift(self) -> int:
        """What is taken from the weights to fit them to an instruction for signed bytes."""
        return 128 if self.dot and self.dot.left == np.int8 and self.panels.bits == 8 else 0

    @property
    def staged_bytes(self) -> int:
        return self.panels.block + TRAILER_BYTES

    @property
    def widened_bytes(self) -> int:
        return self._widened.record_bytes

    @property
    def rows_to_widen(self) -> int:
        return 3 * self.tallest

    @property
    def sum_factor(self) -> int:
        """For the sums of the rows' blocks, which take the zero points off."""
        return self._shift - self.panels.middle if self.panels.zeros is None else -1

    @property
    def _widened(self) -> Panels:
        zeros = None if self.panels.zeros is None else FLOAT32
        return replace(self.panels, bits=8, scales=FLOAT32, zeros=zeros)

    def widen(self, k: Code, record: Pointer, target: Pointer) -> None:
        panels, wide = self.panels, self._widened
        for first, steps in self._runs(k):
            for step in range(steps):
                weights = self._weights(k, panels, record, first, step)
                store_row(k, target.view(np.uint32) + (first + step) * panels.width, weights)
        store_row(k, (target + wide.scales_start).view(FLOAT32), panels.load_scales(k, record))
        store_row(k, (target + wide.zeros_start).view(FLOAT32), panels.load_zeros(k, record))

    def add(
        self, k: Code, rows: Sequence[Pointer], records: Records, sums: Pointer, widened: bool
    ) -> None:
        panels = self._widened if widened else self.panels
        for record, offset in records:
            starts = [row + offset for row in rows]
            dots = self._dots(k, panels, record, [start.view(INT32) for start in starts])
            scales, zeros = panels.load_scales(k, record), panels.load_zeros(k, record)
            for row, start in enumerate(starts):
                trailer, target = (start + panels.block).view(FLOAT32), sums + row * panels.width
                row_scale, row_sum = trailer[0], trailer[1]
                for vector, total in enumerate(load_row(k, target)):
                    dot = dots[row][vector].value.to(FLOAT32)
                    dot = fma(zeros[vector] - self._shift, row_sum, dot) if zeros else dot + row_sum
                    target.store(vector * k.lanes, fma(dot, scales[vector] * row_scale, total))

    def _runs(self, k: Code) -> Iterator[tuple[Val, int]]:
        """The first step and the count of each run of a block."""
        steps = self.panels.block // 4
        if steps <= _RUN_STEPS:
            yield k.constant(0), steps
        else:
            yield from ((first, _RUN_STEPS) for first in k.range(0, steps, _RUN_STEPS))

    def _weights(
        self, k: Code, panels: Panels, record: Pointer, first: Val, step: int
    ) -> list[Val]:
        """A step's weights, one in each byte."""
        fields = 8 // panels.bits
        words = panels.load_words(k, record, first // fields + step // fields)
        return [_field(word, step % fields, panels.bits) for word in words]

    def _dots(
        self, k: Code, panels: Panels, record: Pointer, rows: Sequence[Pointer]
    ) -> list[list[Variable]]:
        by_pairs = self.dot and self.dot.may_saturate
        # Pairs of whole bytes would saturate, so those are multiplied a half at a time.
        halves = 2 if by_pairs and self.panels.bits == 8 else 1
        totals = [[k.variable(k.zeros(dtype=INT32)) for _ in range(VECTORS)] for _ in rows]
        for first, steps in self._runs(k):
            for half in range(halves):
                parts = totals
                if by_pairs:
                    parts = [[k.variable(k.zeros(dtype=INT32)) for _ in each] for each in totals]
                for step in range(steps):
                    words = self._weights(k, panels, record, first, step)
                    weights = [_field(word, half, 8 // halves) for word in words]
                    for row, cells in zip(rows, parts, strict=True):
                        x = (row + first)[step].splat(k.lanes)
                        for cell, vector in zip(cells, weights, strict=True):
                            cell.value = self._multiply_add(k, vector, x, cell.value)
                if by_pairs:
                    *_, of_words = PAIR_SUMS[k.lanes]
                    for total, part in zip(chain(*totals), chain(*parts), strict=True):
                        pairs = part.value.view(np.int16)
                        factor = pairs.like(16**half)
                        total.value += k.call(of_words, INT32, k.lanes, pairs, factor)
        return totals

    def _multiply_add(self, k: Code, weights: Val, x: Val, total: Val) -> Val:
        if self.dot is None:
            for place in range(0, 32, 8):
                total += (weights >> place & 255).to(INT32) * (x << 24 - place >> 24)
            return total
        if not self.dot.may_saturate:
            return self.dot.emit(k, weights ^ self._shift * 0x01010101, x, total)
        _, of_bytes, _ = PAIR_SUMS[k.lanes]
        pairs = k.call(of_bytes, np.int16, 2 * k.lanes, weights.view(np.uint8), x.view(np.int8))
        return pinned((total.view(np.int16) + pairs).view(INT32))


def _field(word: Val, number: int, bits: int) -> Val:
    """That field of each byte."""
    return word >> number * bits & ((1 << bits) - 1) * 0x01010101
