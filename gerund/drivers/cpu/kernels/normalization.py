"""LayerNorm and RMSNorm, with the elementwise work before and after them."""

import math
import operator
from dataclasses import dataclass, replace
from functools import reduce as fold

from gerund.drivers.cpu.arguments import Arguments, Integer, ListOf, Memory, Real, Ref
from gerund.drivers.cpu.dsl import Lanes, Partial, Val, fma, reduce, select
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes
from gerund.drivers.cpu.parts.emitter import supports_expression
from gerund.drivers.cpu.parts.row_operands import (
    SINGLE_OR_HALF,
    RowExpression,
    RowOperand,
    is_row_major,
)
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT32
from gerund.lower.expression import Check
from gerund.lower.forms import Normalization

OP_TYPES = frozenset({"LayerNormalization", "RMSNormalization"})

_UNROLL = 4


class NormalizeArguments(Arguments):
    output: Memory
    rows: Integer
    per_tile: Integer
    columns: Integer
    epsilon: Real
    prologue: ListOf[RowOperand]
    epilogue: ListOf[RowOperand]


@dataclass(frozen=True)
class NormalizeRows:
    prologue: RowExpression
    epilogue: RowExpression
    centred: bool

    def emit(self, k: TileCode, a: NormalizeArguments) -> None:
        output, x = a.output.of(self.epilogue.expression.dtype), k.thread_scratch(FLOAT32)
        columns, epsilon, count = a.columns, a.epsilon.to(FLOAT32), a.columns.to(FLOAT32)
        prologue, epilogue = self.prologue.emit(k, a.prologue), self.epilogue.emit(k, a.epilogue)
        for row in k.range(*k.part(a.rows, a.per_tile)):
            compute, finish = prologue(row), epilogue(row)
            mean = k.constant(0, FLOAT32)
            total = _Sum(k)
            for i, lanes in k.vectors(0, columns, unroll=_UNROLL):
                value = compute(i, lanes, None)
                x.store(i, value)
                total.add(value, lanes, squared=not self.centred)
            if self.centred:
                mean, total = total.result() / count, _Sum(k)
                for i, lanes in k.vectors(0, columns, unroll=_UNROLL):
                    total.add(x.load(i, k.lanes) - mean, lanes, squared=True)
            # Whatever in the row is not finite shows here.
            variance = total.result() / count
            k.note(variance)
            factor = 1 / (variance + epsilon).apply("sqrt")
            target = output + row * columns
            for i, lanes in k.vectors(0, columns):
                target.store(i, finish(i, lanes, (x.load(i, k.lanes) - mean) * factor), lanes)


class _Sum:
    """Adds into several registers in turn, so that no addition waits for the one before."""

    def __init__(self, k: TileCode) -> None:
        self._parts = [k.variable(k.zeros()) for _ in range(_UNROLL)]

    def add(self, value: Val, lanes: Lanes, *, squared: bool) -> None:
        if isinstance(lanes, Partial):
            value = select(lanes.mask, value, 0)
        part = self._parts.pop(0)
        part.value = fma(value, value, part.value) if squared else part.value + value
        self._parts.append(part)

    def result(self) -> Val:
        return reduce(fold(operator.add, (part.value for part in self._parts)), operator.add)


class Normalize:
    name = "normalization"

    def __init__(self, node: Node, form: Normalization, context: Context) -> None:
        self._context, self._form = context, form
        prologue = RowExpression.of(replace(form.prologue, stored=Check.NONE), node, form.axes)
        epilogue = RowExpression.of(form.epilogue, node, form.axes)
        self._spec = NormalizeRows(prologue, epilogue, form.centred)
        self._function = context.compile(self._spec)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        shape, axes = outputs[0], self._form.axes
        assert shape is not None
        rows, columns = math.prod(shape[:-axes]), math.prod(shape[-axes:])
        before = self._spec.prologue.bind(inputs, shape, columns)
        after = self._spec.epilogue.bind(inputs, shape, columns)
        if before is None or after is None:
            return None
        tiles, per_tile = self._context.split(rows, 2 * columns)
        arguments = NormalizeArguments(
            output=Ref.output(),
            rows=rows,
            per_tile=per_tile,
            columns=columns,
            epsilon=self._form.epsilon,
            prologue=before,
            epilogue=after,
        )
        thread_bytes = (columns + self._context.machine.lanes) * 4
        return CpuLaunch([self._function.phase(tiles, arguments)], thread_bytes=thread_bytes)


def supports(node: Node) -> bool:
    form = node.form
    return (
        isinstance(form, Normalization)
        and form.prologue.dtype in SINGLE_OR_HALF
        and all(map(supports_expression, (form.prologue, form.epilogue)))
        and is_row_major(node)
    )


def prepare(node: Node, context: Context) -> Normalize:
    assert isinstance(node.form, Normalization)
    return Normalize(node, node.form, context)
