"""Resize and Upsample along one or two axes that are neighbours in memory."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, IntegerList, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, fma
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Shapes, operands_of
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.lower.layout import lies_as
from gerund.ops.core.operator import dtype_of
from gerund.ops.resize import Taps, blends, repeating_taps

OP_TYPES = frozenset({"Resize", "Upsample"})
_TAP_BYTES = 16


class ResampleArguments(Arguments):
    image: Memory
    output: Memory
    # The output's rows, over all outer positions.
    rows: Integer
    per_tile: Integer
    # The elements of one outer position of the image, and those of one pixel.
    plane: Integer
    inner: Integer
    # The output's sides, and the taps that each position along them has.
    height: Integer
    width: Integer
    taps_down: Integer
    taps_across: Integer
    # What `ListTaps` has written.
    down: Memory
    across: Memory


class TapsArguments(Arguments):
    # For each tap, its offset and then the bits of its weight as a float64.
    table: Memory
    # The same for one period, with positions in place of offsets.
    pattern: IntegerList
    period: Integer
    taps: Integer
    # The axis in the output and in the image, and the image's stride along it.
    outputs: Integer
    size: Integer
    stride: Integer


@dataclass(frozen=True)
class ListTaps:
    """Repeats a pattern of taps along one axis."""

    def emit(self, k: TileCode, a: TapsArguments) -> None:
        table = a.table.of(INT64)
        for position in k.range(a.outputs):
            shift, within = divmod(position, a.period)
            for tap in k.range(a.taps):
                source, target = 2 * (within * a.taps + tap), 2 * (position * a.taps + tap)
                index = (a.pattern[source] + shift).at_least(0).at_most(a.size - 1)
                table[target], table[target + 1] = index * a.stride, a.pattern[source + 1]


@dataclass(frozen=True)
class Resample:
    """Sees the image as [outer, down, across, inner]."""

    dtype: DType
    blends: bool

    def emit(self, k: TileCode, a: ResampleArguments) -> None:
        image, output = a.image.of(self.dtype), a.output.of(self.dtype)
        inner, width, down, across = a.inner, a.width, a.down.of(INT64), a.across.of(INT64)

        def weight(taps: Pointer, tap: Val) -> Val:
            return taps[2 * tap + 1].view(FLOAT64).to(FLOAT32)

        def sample(source: Pointer, y: Val, x: Val, at: Val | int, lanes: Lanes) -> Val:
            if not self.blends:
                return (source + down[2 * y] + across[2 * x]).load(at, lanes)
            total = k.variable(k.zeros(1 if lanes == 1 else k.lanes))
            for i in k.range(y * a.taps_down, (y + 1) * a.taps_down):
                line = k.variable(total.value.like(0))
                for j in k.range(x * a.taps_across, (x + 1) * a.taps_across):
                    value = (source + down[2 * i] + across[2 * j]).load(at, lanes)
                    line.value = fma(value, weight(across, j), line.value)
                total.value = fma(line.value, weight(down, i), total.value)
            return total.value

        for row in k.range(*k.part(a.rows, a.per_tile)):
            outer, y = divmod(row, a.height)
            source, target = image + outer * a.plane, output + row * width * inner
            with k.when(inner >= k.lanes):
                for x in k.range(width):
                    for start in k.range(0, inner, k.lanes):
                        # The last vector overlaps the one before.
                        at = start.at_most(inner - k.lanes)
                        k.store_noted(target, x * inner + at, sample(source, y, x, at, k.lanes))
            with k.otherwise():
                for at in k.range(inner):
                    for x in k.range(width):
                        k.store_noted(target, x * inner + at, sample(source, y, x, at, 1))


class Resize:
    name = "resize"

    def __init__(self, node: Node, context: Context) -> None:
        self._node, self._context = node, context
        self._function = context.compile(Resample(dtype_of(node), blends(node)))
        self._list_taps = context.compile(ListTaps())

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape = inputs[0] or ()
        by_axis = repeating_taps(self._node, *operands_of(inputs, known))
        order = self._node.output.layout or range(len(shape))
        # An axis of size 1 leads, so that there always are two to resample.
        sizes = [1, *(shape[axis] for axis in order)]
        taps = [None, *(by_axis[axis] for axis in order)]
        moved = [axis for axis, along in enumerate(taps) if along]
        if not moved or moved[-1] - moved[0] > 1 or any(t.outside.any() for t in taps if t):
            return None
        last = moved[-1]
        down, across = (taps[axis] or _unchanged() for axis in (last - 1, last))
        inner = math.prod(sizes[last + 1 :])
        height, width = [1, *((outputs[0] or ())[axis] for axis in order)][last - 1 : last + 1]
        taps_down, taps_across = down.indices.shape[1], across.indices.shape[1]
        tables = Ref.scratch(), Ref.scratch(height * taps_down * _TAP_BYTES)
        rows = math.prod(sizes[: last - 1]) * height
        tiles, per_tile = self._context.split(rows, width * inner * taps_down * taps_across)
        arguments = ResampleArguments(
            image=Ref.input(0),
            output=Ref.output(),
            rows=rows,
            per_tile=per_tile,
            plane=math.prod(sizes[last - 1 :]),
            inner=inner,
            height=height,
            width=width,
            taps_down=taps_down,
            taps_across=taps_across,
            down=tables[0],
            across=tables[1],
        )
        phases = [
            self._listing(tables[0], down, height, sizes[last - 1], sizes[last] * inner),
            self._listing(tables[1], across, width, sizes[last], inner),
            self._function.phase(tiles, arguments),
        ]
        return CpuLaunch(phases, (height * taps_down + width * taps_across) * _TAP_BYTES)

    def _listing(self, table: Ref, taps: Taps, outputs: int, size: int, stride: int) -> Phase:
        pairs = np.stack([taps.indices, taps.weights.astype(FLOAT64).view(INT64)], axis=-1)
        arguments = TapsArguments(
            table=table,
            pattern=pairs.ravel().tolist(),
            period=pairs.shape[0],
            taps=pairs.shape[1],
            outputs=outputs,
            size=size,
            stride=stride,
        )
        return self._list_taps.phase(1, arguments)


def _unchanged() -> Taps:
    return Taps(np.zeros((1, 1), INT64), np.ones((1, 1)), np.zeros(1, bool))


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and lies_as(node.input(0), node.output.layout)
    )


def prepare(node: Node, context: Context) -> Resize:
    return Resize(node, context)
