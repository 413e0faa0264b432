"""The Reduce operators, over any axes and in any layout. Floats are summed in float64."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Partial, Pointer, Val, computed_as, reduce, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes, operands_of
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.emitter import NATIVE_TYPES, check
from gerund.drivers.cpu.parts.walk import Walk, WalkArguments, plan_walk
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import BOOL, FLOAT64, FLOAT_TYPES
from gerund.lower.expression import Check, check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.reductions import keeps_dims, reduce_axes
from gerund.plan.layouts import coalesce, strides_of

_FLOATS_ONLY = frozenset({"ReduceL2", "ReduceLogSum", "ReduceMean"})
_EXTREMES = frozenset({"ReduceMax", "ReduceMin"})
OP_TYPES = _FLOATS_ONLY | _EXTREMES | {"ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare"}

# Independent sums that hide the latency of an addition.
_CHAINS = 2


class ReduceArguments(Arguments):
    output: Memory
    data: Memory
    # The reduced axes, merged into two.
    inner: Integer
    inner_stride: Integer
    outer: Integer
    outer_stride: Integer
    # Over the axes that stay, in the output and the data.
    walk: WalkArguments


@dataclass(frozen=True)
class Reduce:
    op_type: str
    dtype: DType
    read: Check
    stored: Check

    @property
    def _fold(self) -> Callable[[Val, Val], Val]:
        folds = {"ReduceMax": Val.max, "ReduceMin": Val.min, "ReduceProd": operator.mul}
        return folds.get(self.op_type, operator.add)

    def _neutral(self, k: TileCode, lanes: int) -> Val:
        if self.op_type not in _EXTREMES:
            wide = FLOAT64 if self.dtype in FLOAT_TYPES else self.dtype
            return k.constant(int(self.op_type == "ReduceProd"), wide, lanes)
        low, high = (0, 1) if self.dtype == BOOL else (-math.inf, math.inf)
        if self.dtype.kind in "iu":
            low, high = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        bound = low if self.op_type == "ReduceMax" else high
        return k.constant(bound, computed_as(self.dtype), lanes)

    def _add(self, k: TileCode, total: Val, source: Pointer, lanes: Lanes) -> Val:
        x = source.load(0, lanes)
        check(k, x, self.read, lanes)
        x = x.to(total.dtype)
        if self.op_type in ("ReduceL2", "ReduceSumSquare"):
            x *= x
        folded = self._fold(total, abs(x) if self.op_type == "ReduceL1" else x)
        return select(lanes.mask, folded, total) if isinstance(lanes, Partial) else folded

    def _store(self, k: TileCode, target: Pointer, total: Val, count: Val) -> None:
        if self.op_type == "ReduceMean":
            total /= count.max(1).to(FLOAT64)
        elif self.op_type == "ReduceL2":
            total = total.apply("sqrt")
        elif self.op_type == "ReduceLogSum":
            total = maths.log(total)
        result = total.to(computed_as(self.dtype))
        target.store(0, result)
        check(k, target.rounded(result), self.stored)

    def emit(self, k: TileCode, a: ReduceArguments) -> None:
        output, data = a.output.of(self.dtype), a.data.of(self.dtype)
        inner, inner_stride, outer, outer_stride = a.inner, a.inner_stride, a.outer, a.outer_stride
        walk = Walk(k, a.walk, 2)
        output_step, data_step = walk.strides
        width = _CHAINS * k.lanes

        def side_by_side(target: Pointer, source: Pointer, lanes: int) -> None:
            total = k.variable(self._neutral(k, lanes))
            for j in k.range(outer):
                for i in k.range(inner):
                    element = source + (j * outer_stride + i * inner_stride)
                    total.value = self._add(k, total.value, element, lanes)
            self._store(k, target, total.value, inner * outer)

        def along_rows(target: Pointer, source: Pointer) -> None:
            total = k.variable(self._neutral(k, width))
            for j in k.range(outer):
                for i, lanes in k.vectors(0, inner, width):
                    total.value = self._add(k, total.value, source + (j * outer_stride + i), lanes)
            self._store(k, target, reduce(total.value, self._fold), inner * outer)

        for (output_at, data_at), length, _ in walk.runs():
            target, source = output + output_at, data + data_at
            with k.when((output_step == 1) & (data_step == 1) & (length >= width)):
                for start in k.range(0, length, width):
                    at = start.at_most(length - width)
                    side_by_side(target + at, source + at, width)
            with k.otherwise():
                for at in k.range(length):
                    pair = target + at * output_step, source + at * data_step
                    with k.when((inner_stride == 1) & (inner >= width)):
                        along_rows(*pair)
                    with k.otherwise():
                        side_by_side(*pair, 1)


class Reduction:
    name = "reduce"

    def __init__(self, node: Node, context: Context) -> None:
        self._node = node
        self._context = context
        source = node.input(0)
        # A NaN or Inf shows in a sum, but a maximum or minimum may drop an Inf.
        hides = node.op_type in _EXTREMES and source.constant is None
        read = check_for(source) if hides else Check.NONE
        spec = Reduce(node.op_type, dtype_of(node), read, check_for(node.output))
        self._function = context.compile(spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        node, shape = self._node, inputs[0] or ()
        reduced = reduce_axes(node, *operands_of(inputs, known))
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        strides = strides_of(shape, node.input(0).layout)
        folded = coalesce([shape[a] for a in reduced], [[strides[a] for a in reduced]])
        if len(folded) > 2 or 0 in shape:
            return None
        inner, outer, *_ = *folded, (1, 0)
        target = strides_of(outputs[0] or (), node.output.layout)
        if keeps_dims(node):
            target = [target[axis] for axis in kept]
        axes = coalesce([shape[a] for a in kept], [target, [strides[a] for a in kept]])
        multiple = 64 if axes[0][2] == 1 else 1
        tiles, walk = plan_walk(self._context, axes, inner[0] * outer[0], multiple)
        arguments = ReduceArguments(
            output=Ref.output(),
            data=Ref.input(0),
            inner=inner[0],
            inner_stride=inner[1],
            outer=outer[0],
            outer_stride=outer[1],
            walk=walk,
        )
        return CpuLaunch([self._function.phase(tiles, arguments)])


def supports(node: Node) -> bool:
    allowed = FLOAT_TYPES if node.op_type in _FLOATS_ONLY else NATIVE_TYPES
    return not node.domain and node.op_type in OP_TYPES and dtype_of(node) in allowed


def prepare(node: Node, context: Context) -> Reduction:
    return Reduction(node, context)
