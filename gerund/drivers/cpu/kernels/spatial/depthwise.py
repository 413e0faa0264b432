"""Convolution with one filter for each channel."""

from dataclasses import dataclass

from gerund.drivers.cpu.dsl import fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Ref
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, Results
from gerund.drivers.cpu.kernels.spatial.sliding import Sliding, sliding_launch
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes


@dataclass(frozen=True)
class ChannelFilter:
    image: DType
    rank: int
    epilogue: Epilogue

    def emit(self, k: TileCode) -> None:
        image, weights, bias = k.pointer(self.image), k.pointer(FLOAT32), k.pointer(FLOAT32)
        sliding, results = Sliding(k, self.rank), Results(k, self.epilogue)
        for pixel in sliding.pixels():
            at = pixel.number * sliding.channels
            for channels, lanes in sliding.vectors():
                sums = [k.variable(bias.load(channel, lanes)) for channel in channels]
                for source, tap in sliding.taps(pixel):
                    for total, channel in zip(sums, channels, strict=True):
                        x = (image + source).load(channel, lanes)
                        total.value = fma(x, (weights + tap).load(channel, lanes), total.value)
                for total, channel in zip(sums, channels, strict=True):
                    results.write(total.value, at, channel, lanes)


class Depthwise:
    name = "depthwise"

    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context
    ) -> None:
        self._context = context
        self._function = context.compile(ChannelFilter(image, filters.rank, epilogue))
        self._buffers = (
            Ref.input(0),
            Ref.packed(filters.pack(context, "depthwise", lambda weights: weights[:, :, 0, 0].T)),
            Ref.packed(filters.pack_bias(context, 1)),
            *epilogue.buffers(),
        )

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        return sliding_launch(self._function, self._buffers, image, window, self._context)
