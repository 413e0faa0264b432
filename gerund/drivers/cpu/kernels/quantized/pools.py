"""MaxPool, AveragePool and GlobalAveragePool of bytes."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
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
            for run, lanes in channel_runs(k, 0, sliding.channels):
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
                results.writer(run[:1], totals[0].lanes)(totals, pixel.number)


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
