"""Scales a layer's sums, rounds them to bytes, adds a residual and stores them."""

from collections.abc import Iterator, Sequence

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Val, concat, fma
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.lower.integer_forms import Grid, Residual

# Adding this to a small float rounds it to the nearest even integer, held in the low bits.
_ROUNDER = 1.5 * 2**23


class ResultArguments(Arguments):
    output: Memory
    channels: Integer
    # [2, channel]: the gain and the offset.
    scaling: Memory
    # The bounds of the output less its zero point, and that.
    low: Real
    high: Real
    zero: Integer
    has_residual: Integer
    residual: Memory
    # The bounds of the result to which the residual is added.
    first_low: Real
    first_high: Real
    first_gain: Real
    residual_gain: Real
    residual_offset: Real


def result_arguments(
    scaling: Array, result: Grid | None, residual: Residual | None = None
) -> ResultArguments:
    first = result or Grid(FLOAT32, 1, 0, 0, 0)
    operand, last = residual or (first, first)
    residual_gain = float(np.float32(operand.scale / last.scale))
    return ResultArguments(
        output=Ref.output(),
        channels=scaling.shape[1],
        scaling=Ref.packed(scaling),
        low=last.low - last.zero,
        high=last.high - last.zero,
        zero=last.zero,
        has_residual=int(residual is not None),
        residual=Ref.input(1) if residual else Ref.null(),
        first_low=first.low - first.zero,
        first_high=first.high - first.zero,
        first_gain=first.scale / last.scale,
        residual_gain=residual_gain,
        residual_offset=-operand.zero * residual_gain,
    )


def channel_runs(k: TileCode, count: Val) -> Iterator[tuple[list[Val], int]]:
    """Covers channels with four vectors at a time, then one, then scalars: starts and lanes.

    AVX2 has no masked loads or stores of bytes.
    """
    done = k.index(0)
    for vectors, lanes in ((4, k.lanes), (1, k.lanes), (1, 1)):
        stop = count & -(vectors * lanes)
        for channel in k.range(done, stop, vectors * lanes):
            yield [channel + i * lanes for i in range(vectors)], lanes
        done = stop


class Results:
    """A residual has the type `source`. Signed and unsigned outputs share their code."""

    def __init__(self, k: TileCode, a: ResultArguments, source: DType, rounds: bool) -> None:
        self._k, self._a, self._source, self._rounds = k, a, source, rounds
        self._gains = a.scaling.of(FLOAT32)
        self._offsets = self._gains + a.channels

    def variants(self) -> Iterator[bool]:
        """A run-time branch for `write`'s `adds`, to be put around the loops that write."""
        for adds in (False, True) if self._rounds else (False,):
            with self._k.when(self._a.has_residual == int(adds)):
                yield adds

    def write(self, sums: Sequence[Val], pixel: Val, channel: Val, adds: bool = False) -> None:
        """`sums` are float32 vectors of neighbouring channels, as many as a power of two."""
        a, lanes = self._a, sums[0].lanes
        at = pixel * a.channels + channel
        steps = []
        for i, total in enumerate(sums):
            gain, offset = (
                p.load(channel + i * lanes, lanes) for p in (self._gains, self._offsets)
            )
            x = fma(total, gain, offset)
            if not self._rounds:
                a.output.of(FLOAT32).store(at + i * lanes, x)
                continue
            if adds:
                x = _clipped(x, a.first_low, a.first_high).apply("roundeven")
                other = a.residual.of(self._source).load(at + i * lanes, lanes).to(FLOAT32)
                other = fma(other, a.residual_gain.to(FLOAT32), a.residual_offset.to(FLOAT32))
                x = fma(x, a.first_gain.to(FLOAT32), other)
            steps.append((_clipped(x, a.low, a.high) + _ROUNDER).view(INT32))
        while len(steps) > 1:
            steps = list(map(concat, steps[::2], steps[1::2]))
        for joined in steps:
            a.output.of(np.uint8).store(at, joined.to(np.uint8) + a.zero.to(np.uint8))

    def prefetch(self, pixel: Val, channel: Val) -> None:
        at = pixel * self._a.channels + channel
        self._a.residual.of(self._source).prefetch(at, locality=2)
        self._a.output.of(np.uint8 if self._rounds else FLOAT32).prefetch(at, locality=2)


def _clipped(x: Val, low: Val, high: Val) -> Val:
    return x.at_least(low.to(FLOAT32)).at_most(high.to(FLOAT32))
