"""A `StatisticsTask`: one pass whose result no thread count changes, and one for a histogram."""

import math
import operator
from dataclasses import dataclass
from functools import partial

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Partial, Pointer, Val, fma, reduce, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Function
from gerund.drivers.cpu.parts.emitter import NATIVE_TYPES
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT64, FLOAT_TYPES, INT32, INT64
from gerund.graph.traced import least, may_hold, most
from gerund.plan.tasks import Buffer

TYPES = NATIVE_TYPES

_FOLDS = (Val.at_most, Val.at_least, *[operator.add] * 4)
_EMPTY = (math.inf, -math.inf, 0, 0, 0, 0)
_MOST_TILES = 16
_SMALLEST_TILE = 8192
# A tile's results get cache lines of their own.
_PARTIAL = 16
_UNROLL = 4


class SummariseArguments(Arguments):
    source: Memory
    # Six numbers for each tile, `_PARTIAL` apart.
    partials: Memory
    count: Integer
    per_tile: Integer


@dataclass(frozen=True)
class Summarise:
    dtype: DType

    def emit(self, k: TileCode, a: SummariseArguments) -> None:
        source, partials = a.source.of(self.dtype), a.partials.of(FLOAT64) + k.tile * _PARTIAL
        start, stop = k.part(a.count, a.per_tile)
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


def _is_finite(x: Val, lanes: Lanes) -> Val:
    finite = abs(x) < math.inf
    return finite & lanes.mask if isinstance(lanes, Partial) else finite


def _contributions(x: Val, lanes: Lanes) -> list[Val]:
    finite = _is_finite(x, lanes)
    low, high, kept = (select(finite, x, empty) for empty in _EMPTY[:3])
    return [low, high, kept, kept * kept, x.is_nan().to(FLOAT64), (abs(x) == math.inf).to(FLOAT64)]


class CombineArguments(Arguments):
    partials: Memory
    target: Memory
    tiles: Integer


@dataclass(frozen=True)
class Combine:
    def emit(self, k: TileCode, a: CombineArguments) -> None:
        partials, target = a.partials.of(FLOAT64), a.target.of(FLOAT64)
        totals = [k.variable(k.constant(empty, FLOAT64)) for empty in _EMPTY]
        for tile in k.range(a.tiles):
            for i, (total, fold) in enumerate(zip(totals, _FOLDS, strict=True)):
                total.value = fold(total.value, partials[tile * _PARTIAL + i])
        for i, total in enumerate(totals):
            target[i] = total.value


class BinArguments(Arguments):
    source: Memory
    target: Memory
    count: Integer
    bins: Integer


@dataclass(frozen=True)
class CountBins:
    """Runs after the statistics are written, since the bins span their min and max."""

    dtype: DType

    def emit(self, k: TileCode, a: BinArguments) -> None:
        source, target, bins = a.source.of(self.dtype), a.target.of(FLOAT64), a.bins
        half, counts = k.lanes // 2, k.thread_scratch(INT64)
        # Each lane counts apart, since neighbours often share a bin. A last bin takes the rest.
        for i in k.range((bins + 1) * half):
            counts[i] = 0
        low, scale = target[0] * 0.5, bins.to(FLOAT64)
        width = target[1] * 0.5 - low
        width = select(width > 0, width, math.inf)
        places = k.stack(INT32, half)
        for i, lanes in k.vectors(0, a.count, half):
            x = source.load(i, lanes).to(FLOAT64)
            place = ((x * 0.5 - low) / width * scale).at_most(scale - 1)
            places.store(0, select(_is_finite(x, lanes), place, scale).to(INT32))
            for lane in range(half):
                counts[places[lane].to(INT64) * half + lane] += 1
        for i in k.range(bins):
            target[i + len(_EMPTY)] = reduce(counts.load(i * half, half), operator.add).to(FLOAT64)


def compile_for(
    context: Context, dtype: DType
) -> tuple[Function[SummariseArguments], Function[CombineArguments]]:
    return context.compile(Summarise(dtype)), context.compile(Combine())


def bind(context: Context, source: Buffer, bins: int) -> CpuLaunch:
    summarise, combine = compile_for(context, source.dtype)
    count = math.prod(source.shape)
    tiles = least(most(count // _SMALLEST_TILE // 2 * 2, 1), _MOST_TILES)
    per_tile = -(-count // (tiles * 64)) * 64
    data, target = Ref.input(0), Ref.output()
    parts = partial(SummariseArguments, source=data, count=count, per_tile=per_tile)
    phases = []
    if may_hold(tiles == 1):
        phases.append(summarise.phase(tiles == 1, parts(partials=target)))
    if may_hold(tiles > 1):
        # Tasks run one at a time, so they can all use the same room.
        room = Ref.packed(context.pack("statistics", (), lambda: np.zeros(_MOST_TILES * _PARTIAL)))
        whole = CombineArguments(partials=room, target=target, tiles=tiles)
        phases.append(summarise.phase(tiles * (tiles > 1), parts(partials=room)))
        phases.append(combine.phase(tiles > 1, whole))
    if not bins:
        return CpuLaunch(phases)
    histogram = BinArguments(source=data, target=target, count=count, bins=bins)
    phases.append(context.compile(CountBins(source.dtype)).phase(1, histogram))
    return CpuLaunch(phases, 0, (bins + 1) * context.machine.lanes // 2 * INT64.itemsize)
