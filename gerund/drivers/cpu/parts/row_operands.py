"""Evaluates an expression along rows, with operands that broadcast over the rows or columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gerund.drivers.cpu.arguments import Arguments, Integer, Items, ListOf, Memory, Ref
from gerund.drivers.cpu.dsl import Lanes, Pointer, Val, lane_count
from gerund.drivers.cpu.kernel import Shapes
from gerund.drivers.cpu.parts.emitter import emit_expression
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType, Node
from gerund.graph.dtypes import FLOAT32, HALF_TYPES
from gerund.lower.expression import Expression
from gerund.plan.tasks import Sizes

# The types that kernels compute in float32.
SINGLE_OR_HALF = HALF_TYPES | {FLOAT32}

# (column, lanes, the producer's result) -> the expression's value.
RowFunction: TypeAlias = Callable[[Val, Lanes, Val | None], Val]


def is_row_major(node: Node) -> bool:
    return all(value.layout is None for value in (*node.inputs, *node.outputs) if value)


class _Run(Arguments):
    """Neighbouring axes that are all broadcast, and have stride 0, or all not."""

    size: Integer
    stride: Integer


class IndexMap(Arguments):
    """Turns a flat index into the offset of an operand that broadcasts."""

    # The innermost first. The outermost run needs no size, so it is not among them.
    runs: ListOf[_Run]
    outermost_stride: Integer

    def offset(self, k: TileCode, index: Val) -> Val:
        """Without broadcasting this costs one multiplication."""
        rest, offset = k.variable(index), k.variable(0)
        for number in k.range(self.runs.count):
            run = self.runs[number]
            rest.value, position = divmod(rest.value, run.size)
            offset.value += position * run.stride
        return offset.value + rest.value * self.outermost_stride


def index_map(shape: Sizes, target: Sizes, unit: int) -> IndexMap:
    """From a flat index of `target` to an offset into `shape`.

    `shape` broadcasts to `target`, and its elements lie `unit` apart.
    """
    # As [size, stride].
    runs: list[list[int]] = []
    for own, size in zip((*shape[::-1], *(1,) * len(target)), target[::-1], strict=False):
        if size == 1:
            continue
        stride = unit if own > 1 else 0
        if runs and bool(runs[-1][1]) == bool(stride):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
        unit *= own
    outermost = runs.pop()[1] if runs else 0
    inner = [_Run(size=size, stride=stride) for size, stride in runs]
    return IndexMap(runs=inner, outermost_stride=outermost)


class RowOperand(Arguments):
    """An operand of a `RowExpression`, and where each row finds its part of it."""

    start: Memory
    rows: IndexMap


class _Operand(NamedTuple):
    position: int
    dtype: DType
    by_row: bool
    by_column: bool


@dataclass(frozen=True)
class RowExpression:
    """An expression over a tensor whose last `axes` axes make a row."""

    expression: Expression
    operands: tuple[_Operand, ...]
    axes: int

    @staticmethod
    def of(expression: Expression, node: Node, axes: int = 1) -> RowExpression:
        operands = []
        for term in expression.operands:
            shape = node.input(term.index).shape
            by_row = shape is None or any(size != 1 for size in shape[:-axes])
            by_column = shape is None or any(size != 1 for size in shape[-axes:])
            operands.append(_Operand(term.index, term.dtype, by_row, by_column))
        return RowExpression(expression, tuple(operands), axes)

    def first_column(self) -> RowExpression:
        """The expression with each operand's first column in the place of every column."""
        operands = tuple(operand._replace(by_column=False) for operand in self.operands)
        return RowExpression(self.expression, operands, self.axes)

    def bind(
        self, inputs: Shapes, shape: Sizes, columns: int, first_input: int = 0
    ) -> list[RowOperand] | None:
        """What `emit` takes, or None if an operand broadcasts in a way that it does not follow.

        The expression's positions count from the node's input `first_input`.
        """
        bound = []
        for operand in self.operands:
            position = first_input + operand.position
            given = inputs[position]
            assert given is not None
            own = (1,) * (len(shape) - len(given)) + given
            row, own_row = shape[-self.axes :], own[-self.axes :]
            if len(own) > len(shape) or (operand.by_column and own_row != row):
                return None
            if any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
                return None
            rows = index_map((), (), 0)
            if operand.by_row:
                unit = columns if operand.by_column else 1
                rows = index_map(own[: -self.axes], shape[: -self.axes], unit)
            bound.append(RowOperand(start=Ref.input(position), rows=rows))
        return bound

    def emit(self, k: TileCode, bound: Items[RowOperand]) -> Callable[[Val], RowFunction]:
        """Give a function that takes a row's number and gives the expression along that row."""
        pairs = list(zip(self.operands, bound.exactly(len(self.operands)), strict=True))

        def at_row(row: Val) -> RowFunction:
            starts = [
                a.start.of(operand.dtype) + (a.rows.offset(k, row) if operand.by_row else 0)
                for operand, a in pairs
            ]
            return self._row_function(k, starts)

        return at_row

    def _row_function(self, k: TileCode, starts: Sequence[Pointer]) -> RowFunction:
        sources = {
            operand.position: start if operand.by_column else start[0]
            for operand, start in zip(self.operands, starts, strict=True)
        }

        def evaluate(column: Val, lanes: Lanes, result: Val | None) -> Val:
            def read(position: int) -> Val:
                source = sources[position]
                return source.load(column, lanes) if isinstance(source, Pointer) else source

            value = emit_expression(k, self.expression, operand=read, result=result, lanes=lanes)
            return value.splat(lane_count(lanes))

        return evaluate
