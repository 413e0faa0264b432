"""Convolution with one filter for each channel."""

from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Memory, Ref
from gerund.drivers.cpu.dsl import fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch
from gerund.drivers.cpu.kernels.spatial.filters import Filters
from gerund.drivers.cpu.kernels.spatial.results import Epilogue, ResultArguments, Results
from gerund.drivers.cpu.kernels.spatial.sliding import Sliding, SlidingArguments, plan_sliding
from gerund.drivers.cpu.spec import Spec
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Array, DType
from gerund.graph.dtypes import FLOAT32
from gerund.ops.core.windows import Window
from gerund.plan.tasks import Sizes


class FilterArguments(Arguments):
    weights: Memory
    bias: Memory
    sliding: SlidingArguments
    results: ResultArguments


class SlidingFilter:
    """Launches a convolution whose code slides over the image with `Sliding`."""

    def __init__(
        self,
        spec: Spec[FilterArguments],
        weights: Array,
        bias: Array,
        epilogue: Epilogue,
        context: Context,
    ) -> None:
        self._context, self._function = context, context.compile(spec)
        self._weights, self._bias = Ref.packed(weights), Ref.packed(bias)
        self._results = epilogue.arguments()

    def launch(self, image: Sizes, output: Sizes, window: Window) -> CpuLaunch:
        tiles, sliding, thread_bytes = plan_sliding(self._context, image, window)
        arguments = FilterArguments(
            weights=self._weights, bias=self._bias, sliding=sliding, results=self._results
        )
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


@dataclass(frozen=True)
class ChannelFilter:
    image: DType
    rank: int
    epilogue: Epilogue

    def emit(self, k: TileCode, a: FilterArguments) -> None:
        image = a.sliding.image.of(self.image)
        weights, bias = a.weights.of(FLOAT32), a.bias.of(FLOAT32)
        sliding, results = Sliding(k, a.sliding, self.rank), Results(k, a.results, self.epilogue)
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


class Depthwise(SlidingFilter):
    name = "depthwise"

    def __init__(
        self, filters: Filters, image: DType, epilogue: Epilogue, context: Context
    ) -> None:
        weights = filters.pack(context, "depthwise", lambda weights: weights[:, :, 0, 0].T)
        spec = ChannelFilter(image, filters.rank, epilogue)
        super().__init__(spec, weights, filters.pack_bias(context, 1), epilogue, context)
