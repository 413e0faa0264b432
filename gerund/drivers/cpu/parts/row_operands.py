"""Evaluates an expression along rows, with operands that broadcast over the rows or columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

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

_MOST_RUNS = 5

# (column, lanes, the producer's result) -> the expression's value.
RowFunction: TypeAlias = Callable[[Val, Lanes, Val | None], Val]


def is_row_major(node: Node) -> bool:
    return all(value.layout is None for value in (*node.inputs, *node.outputs) if value)


def index_map(shape: Sizes, target: Sizes, unit: int) -> list[int] | None:
    """The integers for an `IndexMap` from a flat index of `target` to an offset into `shape`.

    `shape` broadcasts to `target`, and its elements lie `unit` apart.
    """
    # Runs of axes that are all broadcast or all not, innermost first, as [size, stride].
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
    if len(runs) > _MOST_RUNS:
        return None
    outermost = runs.pop()[1] if runs else 0
    flat = [number for run in runs for number in run]
    return [len(flat), outermost, *flat, *[0] * (2 * _MOST_RUNS - len(flat))]


class IndexMap:
    """Takes the next integers of the phase. Without broadcasting it costs one multiplication."""

    def __init__(self, k: TileCode) -> None:
        self._k = k
        self._count, self._outermost = k.integers(2)
        self._runs = k.remaining_integers()
        k.integers(2 * _MOST_RUNS)

    def __call__(self, index: Val) -> Val:
        rest, offset = self._k.variable(index), self._k.variable(0)
        for run in self._k.range(0, self._count, 2):
            rest.value, position = divmod(rest.value, self._runs[run])
            offset.value += position * self._runs[run + 1]
        return offset.value + rest.value * self._outermost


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

    def bind(self, inputs: Shapes, shape: Sizes, columns: int) -> list[int] | None:
        """The integers that `emit` takes; None if an operand broadcasts in another way."""
        integers: list[int] = []
        for operand in self.operands:
            given = inputs[operand.position]
            assert given is not None
            own = (1,) * (len(shape) - len(given)) + given
            row, own_row = shape[-self.axes :], own[-self.axes :]
            if len(own) > len(shape) or (operand.by_column and own_row != row):
                return None
            if any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
                return None
            if operand.by_row:
                unit = columns if operand.by_column else 1
                mapping = index_map(own[: -self.axes], shape[: -self.axes], unit)
                if mapping is None:
                    return None
                integers += mapping
        return integers

    def emit(self, k: TileCode, first_input: int | Val) -> Callable[[Val], RowFunction]:
        """Give a function of the row. The node's inputs are the buffers from `first_input` on."""
        bases = [k.pointer_at(first_input + o.position, o.dtype) for o in self.operands]
        maps = [IndexMap(k) if operand.by_row else None for operand in self.operands]

        def at_row(row: Val) -> RowFunction:
            starts = [b + m(row) if m else b for b, m in zip(bases, maps, strict=True)]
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
