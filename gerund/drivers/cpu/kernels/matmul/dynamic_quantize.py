"""DynamicQuantizeLinear: one pass finds the range, and a second one quantises."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Val, reduce, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.row_operands import is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32, INT32
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"DynamicQuantizeLinear"})

# Floats from one tile's range to the next, so that each has a cache line.
_RANGE_STRIDE = 16
_UNROLL = 4


class QuantizeArguments(Arguments):
    x: Memory
    # The least and the greatest element of each tile.
    ranges: Memory
    y: Memory
    scale: Memory
    zero_point: Memory
    count: Integer
    per_tile: Integer
    tiles: Integer


@dataclass(frozen=True)
class FindRange:
    def emit(self, k: TileCode, a: QuantizeArguments) -> None:
        x, ranges = a.x.of(FLOAT32), a.ranges.of(FLOAT32)
        lows = [k.variable(k.zeros()) for _ in range(_UNROLL)]
        highs = [k.variable(k.zeros()) for _ in range(_UNROLL)]
        vectors = k.vectors(*k.part(a.count, a.per_tile), unroll=_UNROLL)
        for turn, (i, lanes) in enumerate(vectors):
            value, low, high = x.load(i, lanes), lows[turn % _UNROLL], highs[turn % _UNROLL]
            k.note(value)
            low.value, high.value = low.value.at_most(value), high.value.at_least(value)
        for slot, (variables, combine) in enumerate(((lows, Val.at_most), (highs, Val.at_least))):
            total = variables[0].value
            for variable in variables[1:]:
                total = combine(total, variable.value)
            ranges[k.tile * _RANGE_STRIDE + slot] = reduce(total, combine)


@dataclass(frozen=True)
class Quantize:
    def emit(self, k: TileCode, a: QuantizeArguments) -> None:
        x, ranges, y = a.x.of(FLOAT32), a.ranges.of(FLOAT32), a.y.of(np.uint8)
        low, high = k.variable(ranges[0]), k.variable(ranges[1])
        for tile in k.range(1, a.tiles):
            low.value = low.value.at_most(ranges[tile * _RANGE_STRIDE])
            high.value = high.value.at_least(ranges[tile * _RANGE_STRIDE + 1])
        scale = select(high.value == low.value, 1, (high.value - low.value) / 255)
        zero_point = (-low.value / scale).apply("roundeven").at_least(0).at_most(255)
        with k.when(k.tile == 0):
            k.store_noted(a.scale.of(FLOAT32), 0, scale)
            a.zero_point.of(np.uint8)[0] = zero_point.to(INT32).to(np.uint8)
        for i, lanes in k.vectors(*k.part(a.count, a.per_tile), _UNROLL * k.lanes):
            whole = ((x.load(i, lanes) / scale).apply("roundeven") + zero_point).to(INT32)
            y.store(i, whole.at_least(0).at_most(255).to(np.uint8), lanes)


class DynamicQuantize:
    name = "dynamic_quantize"

    def __init__(self, context: Context) -> None:
        self._context = context
        self._find, self._quantize = context.compile(FindRange()), context.compile(Quantize())

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        assert inputs[0] is not None
        count = math.prod(inputs[0])
        if not count:
            return None
        tiles, per_tile = self._context.split(count, multiple=64)
        arguments = QuantizeArguments(
            x=Ref.input(0),
            ranges=Ref.scratch(),
            y=Ref.output(0),
            scale=Ref.output(1),
            zero_point=Ref.output(2),
            count=count,
            per_tile=per_tile,
            tiles=tiles,
        )
        phases = [function.phase(tiles, arguments) for function in (self._find, self._quantize)]
        return CpuLaunch(phases, tiles * _RANGE_STRIDE * 4)


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) == FLOAT32
        and len(node.outputs) == 3
        and all(node.outputs)
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> DynamicQuantize:
    return DynamicQuantize(context)
