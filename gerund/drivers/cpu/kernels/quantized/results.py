"""Scales a layer's sums, rounds them to bytes, adds a residual and stores them."""

from collections.abc import Callable, Iterator, Sequence
from types import MappingProxyType
from typing import TypeAlias

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Val, concat, fma, shuffle
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.lower.integer_forms import Grid, Residual

# Adding this to a small float rounds it to the nearest even integer, held in the low bits.
_ROUNDER = 1.5 * 2**23
# By lanes: the feature that packs with saturation, and its prefix and suffix in LLVM's names.
_PACKS = MappingProxyType({8: ("avx2", "avx2", ""), 16: ("avx512bw", "avx512", ".512")})
_HALF_VECTOR_FROM = 16
# For a conversion: by the rounding mode, which is to the nearest even.
_CURRENT_ROUNDING = 4

# Takes float32 sums, and the number of their pixel.
Writer: TypeAlias = Callable[[Sequence[Val], Val], None]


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


def channel_runs(k: TileCode, start: int | Val, stop: Val) -> Iterator[tuple[list[Val], int]]:
    """Covers channels with ever fewer vectors at a time, and then scalars: starts and lanes.

    AVX2 has no masked loads or stores of bytes.
    """
    done = k.index(start)
    half = [(1, k.lanes // 2)] if k.lanes >= _HALF_VECTOR_FROM else []
    for vectors, lanes in ((4, k.lanes), (2, k.lanes), (1, k.lanes), *half, (1, 1)):
        end = ((stop - start) & -(vectors * lanes)) + start
        for channel in k.range(done, end, vectors * lanes):
            yield [channel + i * lanes for i in range(vectors)], lanes
        done = end


class Results:
    """A residual has the type `source`. Signed and unsigned outputs share their code."""

    def __init__(self, k: TileCode, a: ResultArguments, source: DType, rounds: bool) -> None:
        self._k, self._a, self._source, self._rounds = k, a, source, rounds

    def variants(self) -> Iterator[bool]:
        """A run-time branch for `writer`'s `adds`, to be put around the loops that write."""
        for adds in (False, True) if self._rounds else (False,):
            with self._k.when(self._a.has_residual == int(adds)):
                yield adds

    def writer(
        self, run: Sequence[Val], lanes: int, adds: bool = False, order: Sequence[int] = ()
    ) -> Writer:
        """For neighbouring vectors of channels, as many as a power of two.

        `order` has the channel in each lane of the sums, if they are mixed. It rules out `adds`.
        """
        a, scaling, places = self._a, self._a.scaling.of(FLOAT32), np.argsort(order).tolist()
        gains, offsets = (
            _moved([scaling.load(start + i, lanes) for i in run], order)
            for start in (0, a.channels)
        )

        def write(sums: Sequence[Val], pixel: Val) -> None:
            at = pixel * a.channels + run[0]
            steps = list(map(fma, sums, gains, offsets))
            if adds:
                steps = [self._with_residual(x, at + i * lanes) for i, x in enumerate(steps)]
            if self._rounds:
                a.output.of(np.uint8).store(at, _moved([self._rounded(steps)], places)[0])
            for i, x in () if self._rounds else enumerate(_moved(steps, places)):
                a.output.of(FLOAT32).store(at + i * lanes, x)

        return write

    def prefetch(self, pixel: Val, channel: Val, adds: bool) -> None:
        at = pixel * self._a.channels + channel
        self._a.output.of(np.uint8 if self._rounds else FLOAT32).prefetch(at, locality=2)
        if adds:
            self._a.residual.of(self._source).prefetch(at, locality=2)

    def _with_residual(self, x: Val, at: Val) -> Val:
        a = self._a
        x = _clipped(x, a.first_low, a.first_high).apply("roundeven")
        other = a.residual.of(self._source).load(at, x.lanes).to(FLOAT32)
        other = fma(other, a.residual_gain.to(FLOAT32), a.residual_offset.to(FLOAT32))
        return fma(x, a.first_gain.to(FLOAT32), other)

    def _rounded(self, steps: list[Val]) -> Val:
        """One vector of bytes."""
        a = self._a
        feature, *names = _PACKS.get(steps[0].lanes, [""])
        if len(steps) > 1 and self._k.machine.has(feature):
            return self._packed(steps, "llvm.x86.{}.{{}}{}".format(*names))
        steps = [(_clipped(x, a.low, a.high) + _ROUNDER).view(INT32) for x in steps]
        return _joined(steps).to(np.uint8) + a.zero.to(np.uint8)

    def _packed(self, steps: Sequence[Val], intrinsic: str) -> Val:
        """In half the instructions: counted from the lower bound, saturation does the clipping."""
        k, a, lanes = self._k, self._a, steps[0].lanes
        low, high = a.low.to(np.int16), a.high.to(FLOAT32)
        whole = [_nearest(k, x.at_most(high)) for x in steps]
        words = [
            k.call(intrinsic.format("packssdw"), np.int16, 2 * lanes, *pair).apply("ssub.sat", low)
            for pair in zip(whole[::2], whole[1::2], strict=True)
        ]
        packed = k.call(intrinsic.format("packuswb"), np.uint8, 4 * lanes, words[0], words[-1])
        packed += low.to(np.uint8) + a.zero.to(np.uint8)
        # Each 16 bytes of a register were packed apart.
        fours = (4 * part + step for step in range(len(steps)) for part in range(lanes // 4))
        return shuffle(packed, (4 * four + i for four in fours for i in range(4)))


def _nearest(k: TileCode, x: Val) -> Val:
    """As int32, whose least value stands for any that is out of its range."""
    if x.lanes == 8:
        return k.call("llvm.x86.avx.cvt.ps2dq.256", INT32, 8, x)
    rest = k.zeros(16, INT32), k.constant(-1, np.int16), k.constant(_CURRENT_ROUNDING, INT32)
    return k.call("llvm.x86.avx512.mask.cvtps2dq.512", INT32, 16, x, *rest)


def _joined(vectors: Sequence[Val]) -> Val:
    while len(vectors) > 1:
        vectors = list(map(concat, vectors[::2], vectors[1::2]))
    return vectors[0]


def _moved(vectors: list[Val], order: Sequence[int]) -> list[Val]:
    """The same vectors, with the lanes of them all in this order if there is one."""
    if not order:
        return vectors
    whole, lanes = _joined(vectors), vectors[0].lanes
    return [shuffle(whole, order[i : i + lanes]) for i in range(0, len(order), lanes)]


def _clipped(x: Val, low: Val, high: Val) -> Val:
    return x.at_least(low.to(FLOAT32)).at_most(high.to(FLOAT32))
