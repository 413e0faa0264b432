"""InstanceNormalization and GroupNormalization: sum each channel's moments, then apply them."""

import math
import operator
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Pointer, Val, fma, reduce
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.kernels.spatial.product import ceil_div
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64
from gerund.graph.traced import least
from gerund.lower.layout import lies_as, lies_channels_last
from gerund.ops.core.operator import dtype_of
from gerund.ops.normalization import epsilon

OP_TYPES = frozenset({"InstanceNormalization", "GroupNormalization"})

# Each tile sums all the parts of its image again, so there should be few.
_PARTS_PER_THREAD = 2


class MomentsArguments(Arguments):
    image: Memory
    # As [image, part, 2, channel].
    moments: Memory
    channels: Integer
    pixels: Integer
    # The parts of one image, and the pixels of each.
    parts: Integer
    per_part: Integer


class ApplyArguments(Arguments):
    sums: MomentsArguments
    scale: Memory
    bias: Memory
    output: Memory
    # The channels of a group, and those that share a scale.
    group_size: Integer
    per_scale: Integer
    epsilon: Real


class _Part:
    """A tile is a range of one image's pixels."""

    def __init__(self, k: TileCode, a: MomentsArguments, dtype: DType, planar: bool) -> None:
        self.image, self.moments = a.image.of(dtype), a.moments.of(FLOAT64)
        self.channels, self.pixels, self.parts, per_part = a.channels, a.pixels, a.parts, a.per_part
        self.batch, part = divmod(k.tile, self.parts)
        self.count = per_part.at_most(self.pixels - part * per_part)
        start = self.batch * self.channels * self.pixels
        self.start = start + part * per_part * (1 if planar else self.channels)

    def sums(self, tile: Val) -> tuple[Pointer, Pointer]:
        sums = self.moments + tile * 2 * self.channels
        return sums, sums + self.channels


@dataclass(frozen=True)
class SumMoments:
    dtype: DType
    planar: bool

    def emit(self, k: TileCode, a: MomentsArguments) -> None:
        part = _Part(k, a, self.dtype, self.planar)
        sums, squares = part.sums(k.tile)
        x = part.image + part.start
        if self.planar:
            for channel in k.range(part.channels):
                first, second = (k.variable(k.zeros(2 * k.lanes, FLOAT64)) for _ in range(2))
                for i, lanes in k.vectors(0, part.count, 2 * k.lanes):
                    value = x.load(channel * part.pixels + i, lanes).to(FLOAT64)
                    first.value += value
                    second.value = fma(value, value, second.value)
                sums[channel] = reduce(first.value, operator.add)
                squares[channel] = reduce(second.value, operator.add)
            return
        for channel in k.range(2 * part.channels):
            sums[channel] = 0
        for pixel in k.range(part.count):
            for i, lanes in k.vectors(0, part.channels):
                value = x.load(pixel * part.channels + i, lanes).to(FLOAT64)
                sums.store(i, sums.load(i, lanes) + value, lanes)
                squares.store(i, fma(value, value, squares.load(i, lanes)), lanes)


@dataclass(frozen=True)
class ApplyMoments:
    dtype: DType
    planar: bool

    def emit(self, k: TileCode, a: ApplyArguments) -> None:
        part = _Part(k, a.sums, self.dtype, self.planar)
        scale, bias, output = (memory.of(self.dtype) for memory in (a.scale, a.bias, a.output))
        group_size, count = a.group_size, (a.group_size * part.pixels).to(FLOAT64)
        means, factors, shifts = (k.thread_scratch(FLOAT32) + i * part.channels for i in range(3))
        for group in k.range(0, part.channels, group_size):
            totals = [k.variable(k.constant(0, FLOAT64)) for _ in range(2)]
            for tile in k.range(part.batch * part.parts, (part.batch + 1) * part.parts):
                for channel in k.range(group, group + group_size):
                    for total, sums in zip(totals, part.sums(tile), strict=True):
                        total.value += sums[channel]
            mean = totals[0].value / count
            variance = (totals[1].value / count - mean * mean).at_least(0)
            inverse = (1 / (variance + a.epsilon).apply("sqrt")).to(FLOAT32)
            for channel in k.range(group, group + group_size):
                means[channel] = mean.to(FLOAT32)
                factors[channel] = inverse * scale[channel // a.per_scale]
                shifts[channel] = bias[channel // a.per_scale]

        outer, inner = (part.channels, part.count) if self.planar else (part.count, part.channels)
        for row in k.range(outer):
            at = part.start + row * (part.pixels if self.planar else part.channels)
            for i, lanes in k.vectors(0, inner):
                centre, factor, shift = (
                    vector[row] if self.planar else vector.load(i, lanes)
                    for vector in (means, factors, shifts)
                )
                value = fma(part.image.load(at + i, lanes) - centre, factor, shift)
                k.store_noted(output, at + i, value, lanes)


class GroupNormalization:
    name = "group normalization"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        facts = dtype_of(node), _is_planar(node)
        self._sum = context.compile(SumMoments(*facts))
        self._apply = context.compile(ApplyMoments(*facts))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        (batch, channels, *sides), (scales,) = inputs[0] or (), inputs[1] or ()
        pixels, context = math.prod(sides), self._context
        wanted = ceil_div(_PARTS_PER_THREAD * context.threads, batch)
        per_part = ceil_div(pixels, least(context.split(pixels, channels)[0], wanted))
        parts = ceil_div(pixels, per_part)
        group_size = channels // self._node.attrs.get("num_groups", channels)
        sums = MomentsArguments(
            image=Ref.input(0),
            moments=Ref.scratch(),
            channels=channels,
            pixels=pixels,
            parts=parts,
            per_part=per_part,
        )
        results = ApplyArguments(
            sums=sums,
            scale=Ref.input(1),
            bias=Ref.input(2),
            output=Ref.output(),
            group_size=group_size,
            per_scale=channels // scales,
            epsilon=epsilon(self._node),
        )
        phases = [self._sum.phase(batch * parts, sums), self._apply.phase(batch * parts, results)]
        moments = batch * parts * 2 * channels
        return CpuLaunch(phases, moments * FLOAT64.itemsize, 3 * channels * FLOAT32.itemsize)


def _is_planar(node: Node) -> bool:
    return lies_as(node.input(0), None) and lies_as(node.output, None)


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and dtype_of(node) == dtype_of(node, 1) == dtype_of(node, 2)
        and (_is_planar(node) or all(map(lies_channels_last, (node.input(0), node.output))))
    )


def prepare(node: Node, context: Context) -> GroupNormalization:
    return GroupNormalization(node, context)
