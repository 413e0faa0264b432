"""One level of Strassen's scheme, which makes a large product from 7 of 8 quarter products.

The quarters are even and odd rows, the two halves of a chunk of depth, and even and odd panels.
Rows are scaled to a common magnitude first, and one that is not finite is left out, so no row
disturbs its partner beyond rounding. Weights are packed as for any product.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.dsl import Pointer, Val, Variable, reduce, select
from gerund.drivers.cpu.kernel import Context, Function, thread_areas
from gerund.drivers.cpu.kernels.matmul.blocks import (
    Block,
    Blocking,
    Branch,
    Problem,
    ProductArguments,
    chunk_bytes,
    even_share,
    find_block,
    product_arguments,
)
from gerund.drivers.cpu.kernels.matmul.microkernel import (
    TILE_ROWS,
    RegisterTile,
    panel_width,
    prefetch_lines,
)
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.parts.row_operands import IndexMap
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.graph.traced import least, most, pick

_GROUP_COLUMNS = 64
_LEAST_DEPTH = 256
_FEWEST_COLUMNS = 256
# The most by which the norms of two rows, or of two columns, of the weights may differ.
_WIDEST_SPREAD = 64

# Staged rows are interleaved in runs of this many elements, so that a register tile reads its rows
# from one stretch of memory.
_RUN = 8
_PRODUCTS = 7
# For each product, the two quarters of the weights whose difference it takes, numbered as
# 2 * panel + half. 4 is no quarter.
_MINUENDS = (3, 0, 2, 0, 3, 2, 3)
_SUBTRAHENDS = (0, 4, 3, 1, 4, 0, 1)
# Keeps the seven streams in different sets of the cache.
_GAP = 80
_INFINITY_BITS = 0x7F800000


def _left_factors(a11: Val, a12: Val, a21: Val, a22: Val) -> tuple[Val, ...]:
    return a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22


def _quarters(p: list[Val]) -> tuple[tuple[Val, Val], ...]:
    return ((p[4] - p[0]) - (p[3] + p[6]), p[2] + p[4]), (p[1] - p[3], p[0] + p[1] + (p[2] + p[5]))


def suits(weights: Array) -> bool:
    """Whether a [depth, columns] matrix is large and even enough to keep its accuracy."""
    if weights.ndim != 2 or weights.dtype != FLOAT32 or len(weights) % (2 * _RUN):
        return False
    if len(weights) < _LEAST_DEPTH or weights.shape[1] < _FEWEST_COLUMNS:
        return False
    # Mostly zero weights may select or permute inputs, which the plain product does exactly.
    if np.count_nonzero(weights[0]) < weights.shape[1] // 2:
        return False
    with np.errstate(all="ignore"):
        squares = (np.einsum(f"ij,ij->{axis}", weights, weights) for axis in "ij")
        return all(1e-20 < s.max() / _WIDEST_SPREAD**2 <= s.min() < 1e20 for s in squares)


class _Limits(NamedTuple):
    """The rows of a block, and the fewest columns for which a thread must use them."""

    fewest_rows: int
    fewest_columns: int

    @property
    def most_rows(self) -> int:
        """Low, so that threads stage different rows where they can."""
        return 2 * self.fewest_rows


def _limits(machine: Machine) -> _Limits:
    if machine.lanes < 16:
        return _Limits(48, 128)
    # Wider vectors multiply faster, but the weights to be subtracted come from L2 no sooner.
    return _Limits(52, 384) if machine.halves_vectors else _Limits(96, 512)


def pays(context: Context, problem: Problem) -> bool:
    limits = _limits(context.machine)
    columns = problem.columns * problem.branches * -(-problem.rows // limits.most_rows)
    is_wide = columns >= limits.fewest_columns * context.threads
    return (problem.rows >= limits.fewest_rows) & is_wide


def plan_strassen(
    context: Context,
    add_up: Function[ProductArguments],
    problem: Problem,
    length: int,
    left: Ref,
    branches: Sequence[Branch],
) -> tuple[int, ProductArguments, int]:
    """The tiles, arguments and scratch bytes of a thread, for sequences of `length` rows."""
    # No pair of rows spans two sequences of even length. Others are each a matrix of their own.
    rows = pick(length % 2 == 0, problem.rows, length)
    count, problem = problem.rows // rows, problem._replace(rows=rows)
    width = panel_width(context.machine)
    block_rows = even_share(problem.rows, _limits(context.machine).most_rows, 2)
    row_blocks, pairs = -(-problem.rows // block_rows), -(-problem.columns // (2 * width))
    wanted = -(-4 * context.threads // (count * row_blocks * problem.branches))
    group = most(1, least(_GROUP_COLUMNS // 2 // width, pairs // wanted))
    chunk = even_share(problem.depth, chunk_bytes(context.machine) // (2 * width), 2 * _RUN)
    blocking = Blocking(block_rows, row_blocks, 2 * group, -(-pairs // group), chunk)
    height = block_rows // 2 + TILE_ROWS
    starts, size = thread_areas(
        sums=blocking.sums_bytes(context) // 4,
        difference=chunk // 2 * width,
        products=_PRODUCTS * height * group * width,
        staged=_PRODUCTS * (height * problem.depth // 2 + -(-problem.depth // chunk) * _GAP),
        magnitudes=2 * height,
        scales=2 * height,
    )
    offsets = (
        IndexMap(runs=[], outermost_stride=rows * problem.depth),
        IndexMap(runs=[], outermost_stride=0),
    )
    areas = [starts[name] for name in _Areas._fields]
    arguments = product_arguments(add_up, problem, blocking, left, branches, offsets, areas)
    return count * blocking.tiles(problem), arguments, size


class _Areas(NamedTuple):
    difference: Pointer
    products: Pointer
    staged: Pointer
    # For each row: the bits of its largest magnitude, and what it is multiplied by.
    magnitudes: Pointer
    scales: Pointer


@dataclass(frozen=True)
class MultiplyByStrassen:
    """Sums a tile's block for `FinishBlocks`."""

    def emit(self, k: TileCode, a: ProductArguments) -> None:
        block = find_block(k, a, FLOAT32, FLOAT32)
        starts = a.areas.exactly(len(_Areas._fields))
        code = _Strassen(k, block, _Areas(*(k.thread_scratch(FLOAT32) + i for i in starts)))
        with k.when(block.has_new_rows):
            code.measure_rows()
            code.stage_rows()
        code.multiply()
        code.combine()
        code.redo_infinite_rows()


class _Strassen:
    def __init__(self, k: TileCode, block: Block, areas: _Areas) -> None:
        self.k, self.block, self.width = k, block, panel_width(k.machine)
        self.areas = areas._replace(magnitudes=areas.magnitudes.view(INT32))
        # Pairs of rows go into tiles of two heights, the taller first, which may cover a few more.
        self.pairs = block.rows.ceil_div(2)
        self.tiles = self.pairs.ceil_div(TILE_ROWS)
        taller = (self.pairs - self.tiles * (TILE_ROWS - 1)).at_least(1)
        self.boundary, self.height = taller * TILE_ROWS, self.tiles * (TILE_ROWS - 1) + taller

    def row(self, index: Val) -> Pointer:
        return self.block.left + index.at_most(self.block.rows - 1) * self.block.depth

    def chunks(self) -> Iterator[tuple[Val, Val, Pointer, Val]]:
        """Each chunk's start, half its depth, its staged rows, and their size for one product."""
        offset = self.k.variable(0)
        for done in self.k.range(0, self.block.depth, self.block.chunk):
            half = (self.block.depth - done).at_most(self.block.chunk) >> 1
            size = self.height * half + _GAP
            yield done, half, self.areas.staged + offset.value, size
            offset.value += _PRODUCTS * size

    def products(self, pair: Val, product: int | Val) -> Pointer:
        return self.areas.products + (pair * _PRODUCTS + product) * self.height * self.width

    def measure_rows(self) -> None:
        k = self.k
        for index in k.range(2 * self.height):
            row, largest = self.row(index).view(INT32), k.variable(k.zeros(2 * _RUN, INT32))
            for i in k.range(0, self.block.depth, 2 * _RUN):
                largest.value = largest.value.at_least(row.load(i, 2 * _RUN) & 0x7FFFFFFF)
            bits = reduce(largest.value, Val.at_least)
            self.areas.magnitudes[index] = bits
            inverse = ((254 << 23) - _power_of_two(bits)).view(FLOAT32)
            self.areas.scales[index] = select(bits < _INFINITY_BITS, inverse, 0)

    def stage_rows(self) -> None:
        k = self.k
        for done, half, staged, size in self.chunks():
            first = k.variable(0)
            with k.loop(lambda first=first: first.value < self.height):  # type: ignore[misc]
                height = select(first.value < self.boundary, k.index(TILE_ROWS), TILE_ROWS - 1)
                for within in k.range(height):
                    pair = first.value + within
                    target = staged + (first.value * half + within * _RUN)
                    even, odd = (self._scaled_row(2 * pair + i, done) for i in range(2))
                    for i in k.range(0, half, _RUN):
                        factors = _left_factors(even(i), even(i + half), odd(i), odd(i + half))
                        for product, factor in enumerate(factors):
                            target.store(product * size + i * height, factor)
                first.value += height

    def _scaled_row(self, index: Val, start: Val) -> Callable[[Val], Val]:
        row, scale = self.row(index) + start, self.areas.scales[index]
        keep = select(scale == 0, self.k.constant(0, INT32), -1)
        return lambda i: ((row.load(i, _RUN) * scale).view(INT32) & keep).view(FLOAT32)

    def multiply(self) -> None:
        k, block, width = self.k, self.block, self.width
        zeros = k.stack(FLOAT32, _RUN * width)
        for i in k.range(0, _RUN * width, k.lanes):
            zeros.store(i, k.zeros())
        # Three products fetch each of the two panels that come next.
        share = k.index(8 * width).ceil_div(3 * self.tiles)
        for done, half, staged, size in self.chunks():
            for panel in k.range(0, block.panels, 2):
                weights = block.right + (panel * block.panel_size + done * width)
                coming = block.after(panel, 2, done, width)
                for product in k.range(_PRODUCTS):
                    first, second = (_look_up(t, product) for t in (_MINUENDS, _SUBTRAHENDS))
                    minuend, subtrahend = (
                        weights + ((q >> 1) * block.panel_size + (q & 1) * half * width)
                        for q in (first, second)
                    )
                    later = (product >= 3).to(np.int64)
                    fetch = (coming + later * block.panel_size).address
                    fetch += (product.at_most(5) - 3 * later) * self.tiles * share * half
                    work = _Product(
                        staged + product * size, self.areas.difference, half,
                        self.products(panel >> 1, product), done > 0, k.variable(fetch), share,
                    )  # fmt: skip
                    is_plain = second == 4
                    stride = select(is_plain, k.index(0), width)
                    source = _Difference(minuend, zeros.where(is_plain, subtrahend), stride)
                    work.add_tile(k, 0, TILE_ROWS, source)
                    for row in k.range(TILE_ROWS, self.boundary, TILE_ROWS):
                        work.add_tile(k, row, TILE_ROWS)
                    for row in k.range(self.boundary, self.height, TILE_ROWS - 1):
                        work.add_tile(k, row, TILE_ROWS - 1)

    def combine(self) -> None:
        k, block, width = self.k, self.block, self.width
        for pair in k.range(self.pairs):
            factors = [_undo_scale(self.areas.magnitudes[2 * pair + i]) for i in range(2)]
            for panel in k.range(0, block.panels, 2):
                target = block.sums + (2 * pair * block.stride + panel * width)
                for at in range(0, width, k.lanes):
                    sources = (self.products(panel >> 1, p) for p in range(_PRODUCTS))
                    rows = _quarters([s.load(pair * width + at, k.lanes) for s in sources])
                    for i, (left, right) in enumerate(rows):
                        target.store(i * block.stride + at, left * factors[i])
                        target.store(i * block.stride + (width + at), right * factors[i])

    def redo_infinite_rows(self) -> None:
        k, block = self.k, self.block
        for index in k.range(block.rows):
            with k.when(self.areas.magnitudes[index] == _INFINITY_BITS, likely=False):
                for panel in k.range(block.panels):
                    tile, weights = RegisterTile(k, 1), block.right + panel * block.panel_size
                    tile.accumulate([self.row(index)], weights, block.depth)
                    tile.store(block.sums + (index * block.stride + panel * self.width), 0)


class _Difference(NamedTuple):
    minuend: Pointer
    subtrahend: Pointer
    # Zero, where the subtrahend is a few rows of zeros.
    stride: Val


class _Product(NamedTuple):
    """One of the seven, for one chunk and one pair of panels."""

    staged: Pointer
    panel: Pointer
    depth: Val
    sums: Pointer
    resume: Val
    # The address to prefetch next, and the bytes that it moves for each element of depth.
    fetch: Variable
    share: Val

    def add_tile(
        self, k: TileCode, row: int | Val, height: int, source: _Difference | None = None
    ) -> None:
        """With a `source`, it fills the panel on the way, which hides the cost of doing so."""
        width = panel_width(k.machine)
        tile, target = RegisterTile(k, height), self.sums + row * width
        with k.when(self.resume):
            tile.load(target, width)

        def weights(i: Val, at: int | Val) -> Val:
            if source is None:
                return (self.panel + i * width).load(at, k.lanes)
            vector = (source.minuend + i * width).load(at, k.lanes)
            vector -= (source.subtrahend + i * source.stride).load(at, k.lanes)
            (self.panel + i * width).store(at, vector)
            return vector

        # Unrolled, a tile of 24 sums that also fills the panel would spill.
        is_unrolled = source is None or k.machine.registers < 32
        for i in k.range(0, self.depth, _RUN):
            # Enough to skip no line at the pace of the lowest block.
            prefetch_lines(self.fetch.value, 2 * width * FLOAT32.itemsize)
            self.fetch.value += self.share * _RUN
            left = self.staged + (row * self.depth + i * height)
            for step in range(_RUN) if is_unrolled else k.range(_RUN):
                right = [weights(i, step * width + at) for at in range(0, width, k.lanes)]
                tile.update(partial(_staged_element, left + step), right)
                tile.end_step()
        tile.store(target, width)


def _staged_element(first: Pointer, row: int) -> Val:
    return first[row * _RUN]


def _look_up(table: tuple[int, ...], index: Val) -> Val:
    packed = sum(entry << 4 * position for position, entry in enumerate(table))
    return (index.like(packed) >> index * 4) & 15


def _power_of_two(magnitude: Val) -> Val:
    """The bits of a power of two near a magnitude, whose inverse is a normal number too."""
    return (magnitude & _INFINITY_BITS).at_least(1 << 23).at_most(253 << 23)


def _undo_scale(magnitude: Val) -> Val:
    """Zero for a row of zeros, and NaN for a row with a NaN."""
    is_ordinary = (magnitude > 0) & (magnitude < _INFINITY_BITS)
    return select(is_ordinary, _power_of_two(magnitude), magnitude).view(FLOAT32)
