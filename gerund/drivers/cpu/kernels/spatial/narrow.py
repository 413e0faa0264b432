"""Convolution with so few filters that a panel would be nearly empty, as in a last layer.

Its vectors run along the input's channels instead.
"""

import operator
from dataclasses import dataclass

from gerund.drivers.cpu.dsl import fma, reduce
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.spatial.depthwise import FilterArguments, SlidingFilter
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, Results
from gerund.drivers.cpu.kernels.spatial.sliding import Sliding
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32

MOST_FILTERS = 4


@dataclass(frozen=True)
class WindowDots:
    image: DType
    rank: int
    filters: int
    epilogue: Epilogue

    def emit(self, k: TileCode, a: FilterArguments) -> None:
        image = a.sliding.image.of(self.image)
        weights, bias = a.weights.of(FLOAT32), a.bias.of(FLOAT32)
        sliding, results = Sliding(k, a.sliding, self.rank), Results(k, a.results, self.epilogue)
        for pixel in sliding.pixels():
            sums = [k.variable(k.zeros()) for _ in range(self.filters)]
            for channels, lanes in sliding.vectors():
                # Two sums for each filter hide the latency of each other.
                parts = [[k.variable(k.zeros()) for _ in channels[:2]] for _ in sums]
                for source, tap in sliding.taps(pixel):
                    for index, channel in enumerate(channels):
                        x = (image + source).load(channel, lanes)
                        for number, pair in enumerate(parts):
                            row = weights + (tap * self.filters + number * sliding.channels)
                            part = pair[index % 2]
                            part.value = fma(x, row.load(channel, lanes), part.value)
                for total, pair in zip(sums, parts, strict=True):
                    for part in pair:
                        total.value += part.value
            for number, total in enumerate(sums):
                value = reduce(total.value, operator.add) + bias[number]
                results.write(value, pixel.number * self.filters, k.index(number), 1)


class Narrow(SlidingFilter):
    name = "narrow"

    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context
    ) -> None:
        weights = filters.pack(context, "narrow", lambda weights: weights[0].swapaxes(1, 2))
        spec = WindowDots(image, filters.rank, filters.count, epilogue)
        super().__init__(spec, weights, filters.pack_bias(context, 1), epilogue, context)
