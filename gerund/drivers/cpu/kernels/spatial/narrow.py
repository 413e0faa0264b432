"""Convolution with so few filters that a panel would be nearly empty, as in a last layer.

Its vectors run along the input's channels instead.
"""

import operator
from dataclasses import dataclass

from gerund.drivers.cpu.dsl import fma, reduce
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Ref
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, Results
from gerund.drivers.cpu.kernels.spatial.sliding import Sliding, sliding_launch
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes

MOST_FILTERS = 4


@dataclass(frozen=True)
class WindowDots:
    image: DType
    rank: int
    filters: int
    epilogue: Epilogue

    def emit(self, k: TileCode) -> None:
        image, weights, bias = k.pointer(self.image), k.pointer(FLOAT32), k.pointer(FLOAT32)
        sliding, results = Sliding(k, self.rank), Results(k, self.epilogue)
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


class Narrow:
    name = "narrow"

    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context
    ) -> None:
        self._context = context
        self._function = context.compile(WindowDots(image, filters.rank, filters.count, epilogue))
        self._buffers = (
            Ref.input(0),
            Ref.packed(filters.pack(context, "narrow", lambda weights: weights[0].swapaxes(1, 2))),
            Ref.packed(filters.pack_bias(context, 1)),
            *epilogue.buffers(),
        )

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        return sliding_launch(self._function, self._buffers, image, window, self._context)
