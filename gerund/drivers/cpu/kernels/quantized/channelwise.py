"""Depthwise convolutions and pools, which treat each channel alone."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.quantized.filters import Filters
from gerund.drivers.cpu.kernels.quantized.results import (
    ResultArguments,
    Results,
    channel_runs,
    result_arguments,
)
from gerund.drivers.cpu.kernels.spatial.sliding import (
    Sliding,
    SlidingArguments,
    is_modest,
    plan_sliding,
)
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.lower.integer_forms import IntegerPool
from gerund.ops.core.windows import Window, pool_window
from gerund.plan.tasks import Sizes

# Depthwise sums are float32, which holds so many products of two centred bytes exactly.
MOST_TAPS = 256


class DepthwiseArguments(Arguments):
    sliding: SlidingArguments
    taps: Integer
    zero: Integer
    # [tap, channel]
    weights: Memory
    # [2, channel]: what all the taps make of the zero point, negated, and the bias.
    offsets: Memory
    results: ResultArguments


@dataclass(frozen=True)
class WeighWindows:
    source: DType
    rank: int
    rounds: bool

    def emit(self, k: TileCode, a: DepthwiseArguments) -> None:
        image, weights = a.sliding.image.of(self.source), a.weights.of(FLOAT32)
        sliding = Sliding(k, a.sliding, self.rank)
        results = Results(k, a.results, self.source, self.rounds)
        offsets, zero = a.offsets.of(FLOAT32), a.zero.to(FLOAT32)
        for pixel in sliding.pixels():
            for run, lanes in channel_runs(k, sliding.channels):
                sums = [k.variable(k.zeros(lanes)) for _ in run]
                # A whole window leaves the zero point in, and takes it off all taps at once.
                for is_whole in (True, False):
                    with k.when((pixel.taps == a.taps) == is_whole):
                        for total, channel in zip(sums, run, strict=True) if is_whole else ():
                            total.value = offsets.load(channel, lanes)
                        for source, tap in sliding.taps(pixel):
                            for total, channel in zip(sums, run, strict=True):
                                x = (image + source).load(channel, lanes).to(FLOAT32)
                                weight = (weights + tap).load(channel, lanes)
                                total.value = fma(x if is_whole else x - zero, weight, total.value)
                bias = offsets + sliding.channels
                totals = [s.value + bias.load(i, lanes) for s, i in zip(sums, run, strict=True)]
                results.write(totals, pixel.number, run[0])


class Depthwise:
    name = "depthwise"

    def __init__(self, filters: Filters, context: Context) -> None:
        self._filters, self._context = filters, context
        form = filters.form

        def offsets() -> np.ndarray:
            sums = filters.centred().sum(1, INT32)
            return np.stack([-form.source.zero * sums, filters.bias(0, sums)]).astype(FLOAT32)

        self._weights = filters.pack(context, "taps", lambda: filters.centred().T.astype(FLOAT32))
        self._offsets = filters.pack(context, "offsets", offsets)
        self._results = result_arguments(filters.pack_scaling(context), form.result)
        self._function = context.compile(
            WeighWindows(form.source.dtype, len(filters.kernel), form.result is not None)
        )

    def launch(self, image: Sizes, window: Window) -> CpuLaunch:
        tiles, sliding, thread_bytes = plan_sliding(self._context, image, window)
        arguments = DepthwiseArguments(
            sliding=sliding,
            taps=self._filters.depth,
            zero=self._filters.form.source.zero,
            weights=Ref.packed(self._weights),
            offsets=Ref.packed(self._offsets),
            results=self._results,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


class PoolArguments(Arguments):
    sliding: SlidingArguments
    zero: Integer
    results: ResultArguments


@dataclass(frozen=True)
class PoolWindows:
    source: DType
    rank: int
    is_maximum: bool
    counts_padding: bool

    def emit(self, k: TileCode, a: PoolArguments) -> None:
        image, sliding = a.sliding.image.of(self.source), Sliding(k, a.sliding, self.rank)
        results = Results(k, a.results, self.source, rounds=True)
        for pixel in sliding.pixels():
            count = (pixel.padded_taps if self.counts_padding else pixel.taps).at_least(1)
            for run, lanes in channel_runs(k, sliding.channels):
                if self.is_maximum:
                    start = k.constant(np.iinfo(self.source).min, self.source, lanes * len(run))
                    peak = k.variable(start)
                    for source, _ in sliding.taps(pixel):
                        peak.value = peak.value.at_least((image + source).load(run[0], start.lanes))
                    totals = [peak.value.to(FLOAT32) - a.zero.to(FLOAT32)]
                else:
                    total = k.variable(k.zeros(lanes * len(run), INT32))
                    for source, _ in sliding.taps(pixel):
                        total.value += (image + source).load(run[0], lanes * len(run)).to(INT32)
                    centred = total.value - (a.zero * pixel.taps).to(INT32)
                    totals = [centred.to(FLOAT32) / count.to(FLOAT32)]
                results.write(totals, pixel.number, run[0])


class Pool:
    name = "integer pool"

    def __init__(self, form: IntegerPool, channels: int, rank: int, context: Context) -> None:
        self._form, self._context = form, context
        gain, node = form.source.scale / form.result.scale, form.node
        scaling = context.pack(
            ("pool", gain, channels), (), lambda: np.full((channels, 2), [gain, 0], FLOAT32).T
        )
        self._results = result_arguments(scaling, form.result)
        counts_padding = bool(node.attrs.get("count_include_pad"))
        self._function = context.compile(
            PoolWindows(form.source.dtype, rank, node.op_type == "MaxPool", counts_padding)
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        image, node = inputs[0], self._form.node
        assert image is not None
        if node.op_type == "GlobalAveragePool":
            ones, zeros = ((number,) * len(image[2:]) for number in (1, 0))
            window = Window(image[2:], ones, ones, zeros, zeros, ones)
        else:
            window = pool_window(node, image)
        # The bytes of a window must add up within int32.
        if not is_modest(window) or not 0 < math.prod(window.kernel) < 1 << 23:
            return None
        tiles, sliding, thread_bytes = plan_sliding(self._context, image, window)
        zero = self._form.source.zero
        arguments = PoolArguments(sliding=sliding, zero=zero, results=self._results)
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)
