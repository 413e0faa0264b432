"""The register tile at the heart of every float product, and the panels that it reads."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.dsl import Code, Pointer, Val, fma
from gerund.drivers.cpu.machine import Machine
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32

# Six rows keep both FMA pipes busy, and their addresses still fit in registers.
TILE_ROWS = 6
UNROLL = 4
LINE_BYTES = 64


def tile_vectors(machine: Machine) -> int:
    """The vectors across a tile: 12 accumulators of 16 registers, or 24 of 32."""
    return machine.registers // 8


def panel_width(machine: Machine) -> int:
    return tile_vectors(machine) * machine.lanes


def narrow_width(machine: Machine) -> int:
    """A panel for work that would leave much of a wider one empty, or overflow L1 with it.

    It differs only on AVX-512, where its 12 accumulators still keep both FMA pipes busy.
    """
    return min(panel_width(machine), 32)


def pack_panels(matrix: Array, width: int, multiple: int = 1) -> Array:
    """[..., depth, columns] as [..., panels, depth, width], often a view.

    Zeros fill up the columns to a `multiple` of panels.
    """
    *batch, depth, columns = matrix.shape
    if padding := -columns % (width * multiple):
        matrix = np.concatenate([matrix, np.zeros((*batch, depth, padding), matrix.dtype)], axis=-1)
    return matrix.reshape(*batch, depth, (columns + padding) // width, width).swapaxes(-2, -3)


def pinned(value: Val) -> Val:
    """The same value in a register, computed here and with nothing known about it.

    Otherwise LLVM derives row addresses from each other inside the loop, and reorders integer
    sums until they spill.
    """
    machine = value.text.machine
    is_x86_vector = machine.is_x86 and value.lanes > 1
    if is_x86_vector and not machine.has({4: "sse2", 8: "avx", 16: "avx512f"}[value.lanes]):
        return value
    if not machine.is_x86 and value.lanes > 4:
        return value
    kind = "r" if value.lanes == 1 else "v" if is_x86_vector else "w"
    return value.derive(f'call {value.type} asm sideeffect "", "={kind},0"({value.typed})')


def prefetch_lines(address: Val, size: int) -> None:
    """Pull `size` bytes into L2."""
    for offset in range(0, size, LINE_BYTES):
        Pointer.at(address, np.uint8).prefetch(offset, locality=2)


class Prefetch(NamedTuple):
    """Memory to pull into L2 during a product: `step` bytes for each element of depth."""

    start: Pointer
    step: Val
    # Prefetch instructions for every `UNROLL` elements of depth.
    instructions: int = 2

    def emit(self, i: Val, ahead: int) -> None:
        """Those of the instructions that go with the element `i + ahead` of an unrolled loop."""
        if ahead % max(UNROLL // self.instructions, 1) == 0:
            offset = (i + ahead) * self.step
            for line in range(max(self.instructions // UNROLL, 1)):
                (self.start.view(np.uint8) + line * LINE_BYTES).prefetch(offset, locality=2)


class RegisterTile:
    """`rows` by `vectors` accumulators, which start at zero."""

    def __init__(
        self,
        k: Code,
        rows: int,
        vectors: int = 0,
        dtype: DType = FLOAT32,
        multiply_add: Callable[[Val, Val, Val], Val] = fma,
    ) -> None:
        self._k = k
        self._multiply_add = multiply_add
        self.vectors = vectors or tile_vectors(k.machine)
        zeros = k.zeros(dtype=dtype)
        self.sums = [[k.variable(zeros) for _ in range(self.vectors)] for _ in range(rows)]

    def update(self, left: Callable[[int], Val], right: Sequence[Val]) -> None:
        """Add one outer product: the scalar `left(row)` times each vector of `right`."""
        for row, sums in enumerate(self.sums):
            scalar = left(row).splat(self._k.lanes)
            for total, vector in zip(sums, right, strict=True):
                total.value = self._multiply_add(scalar, vector, total.value)

    def end_step(self) -> None:
        """Keeps the next step's loads out of this one. It emits no instruction.

        With 32 registers, LLVM would overlap the steps of an unrolled loop until sums spill.
        """
        if self._k.machine.registers == 32:
            self._k.text.do('call void asm sideeffect "", "~{memory}"()')

    def accumulate(
        self,
        rows: Sequence[Pointer],
        panel: Pointer,
        depth: int | Val,
        prefetch: Prefetch | None = None,
    ) -> None:
        """Add the product of `rows` and a dense panel, which may hold float16 or bfloat16."""
        k = self._k
        stride = self.vectors * k.lanes
        rows = [Pointer.at(pinned(row.address), row.dtype) for row in rows]
        prefetch = prefetch and prefetch._replace(step=pinned(prefetch.step))

        def step(i: Val, ahead: int) -> None:
            at = panel + i * stride + ahead * stride
            right = [at.load(vector * k.lanes, k.lanes) for vector in range(self.vectors)]
            self.update(lambda row: (rows[row] + i)[ahead], right)

        whole = k.index(depth) & -UNROLL
        for i in k.range(0, whole, UNROLL):
            for ahead in range(UNROLL):
                if prefetch:
                    prefetch.emit(i, ahead)
                step(i, ahead)
                self.end_step()
        for i in k.range(whole, depth):
            step(i, 0)

    def cells(self) -> Iterator[tuple[int, int, Val]]:
        """Each accumulator with its row and its first column."""
        for row, sums in enumerate(self.sums):
            for vector, total in enumerate(sums):
                yield row, vector * self._k.lanes, total.value

    def load(self, source: Pointer, stride: int | Val) -> None:
        lanes = self._k.lanes
        for row, sums in enumerate(self.sums):
            for vector, total in enumerate(sums):
                total.value = (source + row * stride).load(vector * lanes, lanes)

    def store(self, target: Pointer, stride: int | Val) -> None:
        for row, column, total in self.cells():
            (target + row * stride).store(column, total)


def row_tiles(k: Code, count: Val, tallest: int = TILE_ROWS) -> Iterator[tuple[Val, int]]:
    """Cover `count` rows, at least one, with tiles of nearly equal height: (first row, height).

    The body is written once for each height. Equal heights avoid a last tile too low to hide the
    latency of its sums.
    """
    tiles = count.ceil_div(tallest)
    low, taller = divmod(count, tiles)
    boundary = taller * (low + 1)
    for height in range(tallest, 0, -1):
        is_low = low == height
        start = is_low.to(np.int64) * boundary
        stop = is_low.to(np.int64) * count + (low + 1 == height).to(np.int64) * boundary
        for row in k.range(start, stop, height):
            yield row, height
