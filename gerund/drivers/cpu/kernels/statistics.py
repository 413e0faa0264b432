"""The six numbers of a `StatisticsTask`, in one pass whose result no thread count changes."""

import math
import operator
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import Lanes, Partial, Pointer, Val, fma, reduce, select
from gerund.drivers.cpu.emitter import NATIVE_TYPES
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Phase, Ref
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT64, FLOAT_TYPES
from gerund.plan.tasks import Buffer

TYPES = NATIVE_TYPES

_FOLDS = (Val.at_most, Val.at_least, *[operator.add] * 4)
_EMPTY = (math.inf, -math.inf, 0, 0, 0, 0)
_MOST_TILES = 16
_SMALLEST_TILE = 8192
# A tile's results get cache lines of their own.
_PARTIAL = 16
_UNROLL = 4


@dataclass(frozen=True)
class Summarise:
    dtype: DType

    def emit(self, k: TileCode) -> None:
        source, partials = k.pointer(self.dtype), k.pointer(FLOAT64) + k.tile * _PARTIAL
        count, per_tile = k.integers(2)
        start = k.tile * per_tile
        stop = (start + per_tile).at_most(count)
        totals = [k.variable(k.constant(empty, FLOAT64)) for empty in _EMPTY]
        rest = k.variable(start)
        if self.dtype in FLOAT_TYPES:
            whole = stop - (stop - start) % (_UNROLL * k.lanes)
            hopeful = self._assuming_finite(k, source, start, whole)
            with k.when(hopeful[3] < math.inf, likely=True):
                rest.value = whole
                for total, value in zip(totals, hopeful, strict=False):
                    total.value = value
        careful = self._element_by_element(k, source, rest.value, stop)
        for i, fold in enumerate(_FOLDS):
            partials[i] = fold(totals[i].value, careful[i])

    def _assuming_finite(self, k: TileCode, source: Pointer, start: Val, stop: Val) -> list[Val]:
        """Min, max, sum and sum of squares; a NaN or Inf shows in the last."""
        half = k.lanes // 2
        held_as = FLOAT64 if self.dtype == FLOAT64 else np.float32
        low, high = (k.variable(k.constant(empty, held_as, k.lanes)) for empty in _EMPTY[:2])
        sums, squares = ([k.variable(k.zeros(half, FLOAT64)) for _ in range(4)] for _ in range(2))
        for i in k.range(start, stop, _UNROLL * k.lanes):
            for part in range(_UNROLL):
                x = source.load(i + part * k.lanes, k.lanes)
                low.value, high.value = low.value.at_most(x), high.value.at_least(x)
            for part in range(2 * _UNROLL):
                x = source.load(i + part * half, half).to(FLOAT64)
                sums[part % 4].value += x
                squares[part % 4].value = fma(x, x, squares[part % 4].value)
        added = [a.value + b.value + c.value + d.value for a, b, c, d in (sums, squares)]
        vectors = (low.value, high.value, *added)
        return [reduce(v, fold).to(FLOAT64) for v, fold in zip(vectors, _FOLDS, strict=False)]

    def _element_by_element(self, k: TileCode, source: Pointer, start: Val, stop: Val) -> list[Val]:
        half = k.lanes // 2
        totals = [k.variable(k.constant(empty, FLOAT64, half)) for empty in _EMPTY]
        for i, lanes in k.vectors(start, stop, half):
            parts = _contributions(source.load(i, lanes).to(FLOAT64), lanes)
            for total, fold, part in zip(totals, _FOLDS, parts, strict=True):
                total.value = fold(total.value, part)
        return [reduce(total.value, fold) for total, fold in zip(totals, _FOLDS, strict=True)]


def _contributions(x: Val, lanes: Lanes) -> list[Val]:
    finite = abs(x) < math.inf
    if isinstance(lanes, Partial):
        finite &= lanes.mask
    low, high, kept = (select(finite, x, empty) for empty in _EMPTY[:3])
    return [low, high, kept, kept * kept, x.is_nan().to(FLOAT64), (abs(x) == math.inf).to(FLOAT64)]


@dataclass(frozen=True)
class Combine:
    def emit(self, k: TileCode) -> None:
        partials, target, tiles = k.pointer(FLOAT64), k.pointer(FLOAT64), k.integer()
        totals = [k.variable(k.constant(empty, FLOAT64)) for empty in _EMPTY]
        for tile in k.range(tiles):
            for i, (total, fold) in enumerate(zip(totals, _FOLDS, strict=True)):
                total.value = fold(total.value, partials[tile * _PARTIAL + i])
        for i, total in enumerate(totals):
            target[i] = total.value


def compile_for(context: Context, dtype: DType) -> tuple[int, int]:
    return context.compile(Summarise(dtype)), context.compile(Combine())


def bind(context: Context, source: Buffer) -> CpuLaunch:
    summarise, combine = compile_for(context, source.dtype)
    count = math.prod(source.shape)
    tiles = min(max(count // _SMALLEST_TILE // 2 * 2, 1), _MOST_TILES)
    per_tile = -(-count // (tiles * 64)) * 64
    if tiles == 1:
        return CpuLaunch([Phase(summarise, 1, (Ref.input(0), Ref.output()), (count, per_tile))])
    # Tasks run one at a time, so they can all use the same room.
    partials = Ref.packed(context.pack("statistics", (), lambda: np.zeros(_MOST_TILES * _PARTIAL)))
    return CpuLaunch(
        [
            Phase(summarise, tiles, (Ref.input(0), partials), (count, per_tile)),
            Phase(combine, 1, (partials, Ref.output()), (tiles,)),
        ]
    )


def summarise_on_host(array: Array) -> list[float]:
    """For element types that native code does not read, such as float8."""
    x = np.abs(array).astype(FLOAT64) if array.dtype.kind == "c" else array.astype(FLOAT64)
    finite = x[np.isfinite(x)]
    extremes = finite.min(initial=math.inf), finite.max(initial=-math.inf)
    return [*extremes, finite.sum(), finite @ finite, np.isnan(x).sum(), np.isinf(x).sum()]
