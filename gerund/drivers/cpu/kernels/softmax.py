"""Softmax and LogSoftmax along any axis."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from gerund.drivers.cpu.arguments import Arguments, Integer, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Partial, Pointer, Val, reduce, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.parts.row_operands import SINGLE_OR_HALF, is_row_major
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32
from gerund.ops.core.operator import dtype_of

OP_TYPES = frozenset({"LogSoftmax", "Softmax"})


def score_lanes(machine: Machine) -> int:
    """Two registers at a time, since each step of an exponential waits for the one before."""
    return 2 * machine.lanes


def keep_scores(k: TileCode, row: Pointer, count: Val, score: Callable[[Val, Lanes], Val]) -> Val:
    """Store a row of scores, filled up to whole vectors with -inf, and return the largest."""
    largest = k.variable(k.constant(-math.inf, FLOAT32, score_lanes(k.machine)))
    for i, lanes in k.vectors(0, count, score_lanes(k.machine)):
        value = score(i, lanes)
        if isinstance(lanes, Partial):
            value = select(lanes.mask, value, -math.inf)
        row.store(i, value)
        largest.value = largest.value.at_least(value)
    return reduce(largest.value, Val.at_least)


def exponentiate(k: TileCode, row: Pointer, count: Val, largest: Val) -> Val:
    """Turn kept scores into `exp(score - largest)`, and return their sum.

    The sum is NaN if a score is NaN or +inf, or if all are -inf.
    """
    lanes = score_lanes(k.machine)
    total = k.variable(k.zeros(lanes))
    for i in k.range(0, count, lanes):
        weight = maths.exp_nonpositive(row.load(i, lanes) - largest)
        total.value += weight
        row.store(i, weight)
    return reduce(total.value, operator.add)


class _LogSum:
    """log(sum(exp(x))) for x <= 0. Counting the zeros apart keeps the digits of a tiny result."""

    def __init__(self, k: TileCode) -> None:
        self._peaks, self._rest = k.variable(k.zeros()), k.variable(k.zeros())

    def add(self, x: Val) -> None:
        self._peaks.value += select(x == 0, x.like(1), 0)
        self._rest.value += select(x == 0, 0, maths.exp_nonpositive(x))

    def result(self, *, across_lanes: bool) -> Val:
        peaks, rest = self._peaks.value, self._rest.value
        if across_lanes:
            peaks, rest = reduce(peaks, operator.add), reduce(rest, operator.add)
        excess = rest + (peaks - 1)
        rounded = excess + 1
        return select(rounded == 1, excess, maths.log(rounded) * (excess / (rounded - 1)))


class SoftmaxArguments(Arguments):
    x: Memory
    y: Memory
    # What the tiles share out: rows, or vectors of neighbouring columns.
    count: Integer
    per_tile: Integer
    # The size of the axis, and the elements from one of its positions to the next.
    length: Integer
    inner: Integer


@dataclass(frozen=True)
class _SoftmaxSpec:
    dtype: DType
    logarithm: bool
    masked: bool
    # The model replaces the NaN of a wholly masked row, so only the scores are checked.
    cleaned: bool = False


@dataclass(frozen=True)
class SoftmaxRows(_SoftmaxSpec):
    """Over the innermost axis."""

    def emit(self, k: TileCode, a: SoftmaxArguments) -> None:
        x, y, kept = a.x.of(self.dtype), a.y.of(self.dtype), k.thread_scratch(FLOAT32)
        for row in k.range(*k.part(a.count, a.per_tile)):
            self._row(k, x + row * a.length, y + row * a.length, kept, a.length)

    def _row(self, k: TileCode, x: Pointer, y: Pointer, kept: Pointer, length: Val) -> None:
        def score(i: Val, lanes: Lanes) -> Val:
            value = x.load(i, lanes)
            if self.cleaned or not self.masked:
                k.note(value, masked=self.masked)
            return value

        largest = keep_scores(k, kept, length, score)
        if self.logarithm:
            log_sum = _LogSum(k)
            for i in k.range(0, length, k.lanes):
                log_sum.add(kept.load(i, k.lanes) - largest)
            offset = log_sum.result(across_lanes=True)
            for i, lanes in k.vectors(0, length):
                result = kept.load(i, k.lanes) - largest - offset
                k.store_noted(y, i, result, lanes, masked=self.masked)
        else:
            factor = 1 / exponentiate(k, kept, length, largest)
            if not self.cleaned:
                k.note(factor)
            for i, lanes in k.vectors(0, length):
                y.store(i, kept.load(i, k.lanes) * factor, lanes)


@dataclass(frozen=True)
class SoftmaxColumns(_SoftmaxSpec):
    """Over an outer axis, for a vector of inner positions at a time."""

    def emit(self, k: TileCode, a: SoftmaxArguments) -> None:
        x, y, length, inner = a.x.of(self.dtype), a.y.of(self.dtype), a.length, a.inner
        vectors = inner.ceil_div(k.lanes)
        for position in k.range(*k.part(a.count, a.per_tile)):
            outer, vector = divmod(position, vectors)
            start, left = outer * length * inner + vector * k.lanes, inner - vector * k.lanes
            with k.when(left >= k.lanes):
                self._columns(k, x + start, y + start, length, inner, k.lanes)
            with k.otherwise():
                self._columns(k, x + start, y + start, length, inner, k.first(left))

    def _columns(
        self, k: TileCode, x: Pointer, y: Pointer, length: Val, stride: Val, lanes: Lanes
    ) -> None:
        largest, total, log_sum = k.variable(x.load(0, lanes)), k.variable(k.zeros()), _LogSum(k)
        for i in k.range(length):
            value = x.load(i * stride, lanes)
            k.note(value, masked=self.masked)
            largest.value = largest.value.at_least(value)
        for i in k.range(length):
            value = x.load(i * stride, lanes) - largest.value
            if self.logarithm:
                log_sum.add(value)
            else:
                total.value += maths.exp_nonpositive(value)
        scale = log_sum.result(across_lanes=False) if self.logarithm else 1 / total.value
        for i in k.range(length):
            value = x.load(i * stride, lanes) - largest.value
            result = value - scale if self.logarithm else maths.exp_nonpositive(value) * scale
            if self.cleaned:
                y.store(i * stride, result, lanes)
            else:
                k.store_noted(y, i * stride, result, lanes, masked=self.masked)


class Softmax:
    name = "softmax"

    def __init__(self, node: Node, context: Context) -> None:
        self._context = context
        # Before opset 13, the operator covers all the axes from its own on.
        self._flattens = node.opset < 13
        self._axis = node.attrs.get("axis", 1 if self._flattens else -1)
        logarithm = node.op_type == "LogSoftmax"
        settings = (dtype_of(node), logarithm, node.input(0).masked, node.output.cleaned)
        self._rows = context.compile(SoftmaxRows(*settings))
        is_innermost = self._flattens or self._axis in (-1, (node.input(0).rank or 0) - 1)
        self._columns = None if is_innermost else context.compile(SoftmaxColumns(*settings))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape, lanes = inputs[0], self._context.machine.lanes
        if not shape:
            return None
        axis = self._axis % len(shape)
        outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
        x, y = Ref.input(0), Ref.output()
        if self._columns is None or inner == 1:
            length *= inner
            tiles, per_tile = self._context.split(outer, 4 * length + 32)
            rows = SoftmaxArguments(
                x=x, y=y, count=outer, per_tile=per_tile, length=length, inner=1
            )
            thread_bytes = (length + score_lanes(self._context.machine)) * 4
            return CpuLaunch([self._rows.phase(tiles, rows)], thread_bytes=thread_bytes)
        count = outer * -(-inner // lanes)
        tiles, per_tile = self._context.split(count, 6 * length * lanes)
        columns = SoftmaxArguments(
            x=x, y=y, count=count, per_tile=per_tile, length=length, inner=inner
        )
        return CpuLaunch([self._columns.phase(tiles, columns)])


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in SINGLE_OR_HALF
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> Softmax:
    return Softmax(node, context)
