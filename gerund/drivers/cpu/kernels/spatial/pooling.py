"""MaxPool and AveragePool over channels-last images."""

import math
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Memory, Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.spatial.sliding import (
    Sliding,
    SlidingArguments,
    is_modest,
    plan_sliding,
)
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32
from gerund.lower.layout import lies_channels_last
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.windows import pool_window

OP_TYPES = frozenset({"MaxPool", "AveragePool"})


class PoolArguments(Arguments):
    output: Memory
    sliding: SlidingArguments


@dataclass(frozen=True)
class WindowMaximum:
    dtype: DType
    rank: int
    masked: bool

    def emit(self, k: TileCode, a: PoolArguments) -> None:
        image, output = a.sliding.image.of(self.dtype), a.output.of(self.dtype)
        sliding = Sliding(k, a.sliding, self.rank)
        for pixel in sliding.pixels():
            at = pixel.number * sliding.channels
            for channels, lanes in sliding.vectors():
                peaks = [k.variable(k.zeros().like(-math.inf)) for _ in channels]
                for source, _ in sliding.taps(pixel):
                    for peak, channel in zip(peaks, channels, strict=True):
                        x = (image + source).load(channel, lanes)
                        k.note(x, masked=self.masked)
                        peak.value = peak.value.max(x)
                for peak, channel in zip(peaks, channels, strict=True):
                    k.store_noted(output, at + channel, peak.value, lanes, masked=self.masked)


@dataclass(frozen=True)
class WindowMean:
    dtype: DType
    rank: int
    counts_padding: bool

    def emit(self, k: TileCode, a: PoolArguments) -> None:
        image, output = a.sliding.image.of(self.dtype), a.output.of(self.dtype)
        sliding = Sliding(k, a.sliding, self.rank)
        for pixel in sliding.pixels():
            at = pixel.number * sliding.channels
            count = pixel.padded_taps if self.counts_padding else pixel.taps
            divisor = count.at_least(1).to(FLOAT32)
            for channels, lanes in sliding.vectors():
                sums = [k.variable(k.zeros()) for _ in channels]
                for source, _ in sliding.taps(pixel):
                    for total, channel in zip(sums, channels, strict=True):
                        total.value += (image + source).load(channel, lanes)
                for total, channel in zip(sums, channels, strict=True):
                    k.store_noted(output, at + channel, total.value / divisor, lanes)


class Pool:
    name = "pool"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        dtype, rank = dtype_of(node), len(node.input(0).shape or ()) - 2
        self._function = context.compile(
            WindowMaximum(dtype, rank, node.input(0).masked)
            if node.op_type == "MaxPool"
            else WindowMean(dtype, rank, bool(node.attrs.get("count_include_pad")))
        )

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        image = inputs[0]
        assert image is not None
        window = pool_window(self._node, image)
        if not is_modest(window):
            return None
        tiles, sliding, thread_bytes = plan_sliding(self._context, image, window)
        arguments = PoolArguments(output=Ref.output(), sliding=sliding)
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and not any(node.outputs[1:])
        and lies_channels_last(node.input(0))
        and lies_channels_last(node.output)
    )


def prepare(node: Node, context: Context) -> Pool:
    return Pool(node, context)
