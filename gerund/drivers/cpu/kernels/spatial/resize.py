"""Resize and Upsample along one or two axes that are neighbours in memory."""

import math
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import (
    Arguments,
    Integer,
    IntegerList,
    Items,
    Memory,
    Ref,
)
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, fma
from gerund.drivers.cpu.kernel import (
    Context,
    CpuLaunch,
    Known,
    Shapes,
    operands_of,
)
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.lower.layout import lies_as
from gerund.ops.core.operator import dtype_of
from gerund.ops.resize import Taps, blends, resize_taps

OP_TYPES = frozenset({"Resize", "Upsample"})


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
    # For each tap, its offset and then the bits of its weight as a float64.
    down: IntegerList
    across: IntegerList


@dataclass(frozen=True)
class Resample:
    """Sees the image as [outer, down, across, inner]."""

    dtype: DType
    blends: bool

    def emit(self, k: TileCode, a: ResampleArguments) -> None:
        image, output = a.image.of(self.dtype), a.output.of(self.dtype)
        inner, width, down, across = a.inner, a.width, a.down, a.across

        def weight(taps: Items[Val], tap: Val) -> Val:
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

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape = inputs[0] or ()
        by_axis = resize_taps(self._node, *operands_of(inputs, known))
        order = self._node.output.layout or range(len(shape))
        # An axis of size 1 leads, so that there always are two to resample.
        sizes = [1, *(shape[axis] for axis in order)]
        taps = [None, *(by_axis[axis] for axis in order)]
        moved = [axis for axis, along in enumerate(taps) if along]
        if not moved or moved[-1] - moved[0] > 1 or any(t.outside.any() for t in taps if t):
            return None
        last = moved[-1]
        down, across = (taps[axis] or _unchanged(sizes[axis]) for axis in (last - 1, last))
        inner = math.prod(sizes[last + 1 :])
        (height, taps_down), (width, taps_across) = down.indices.shape, across.indices.shape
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
            down=_words(down, sizes[last] * inner),
            across=_words(across, inner),
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def _unchanged(size: int) -> Taps:
    return Taps(np.arange(size)[:, None], np.ones((size, 1)), np.zeros(size, bool))


def _words(taps: Taps, step: int) -> list[int]:
    pairs = np.stack([taps.indices * step, taps.weights.astype(FLOAT64).view(INT64)], axis=-1)
    return list(pairs.ravel().tolist())


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and lies_as(node.input(0), node.output.layout)
    )


def prepare(node: Node, context: Context) -> Resize:
    return Resize(node, context)
