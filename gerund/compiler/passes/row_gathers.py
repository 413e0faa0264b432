"""Takes the row numbers out of `x[arange(len(x)), columns]`.

Exporters read an attention mask, or one token of each text, that way. The row numbers hide that
each row of the result comes from the same row of `x`, which keeps a model from being batched.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np

from gerund.compiler.passes.matching import add_before, kind
from gerund.graph import Array, Dim, Node, Value
from gerund.graph.dims import is_nonnegative
from gerund.graph.dtypes import INT64
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops import infer_types
from gerund.ops.core.rules import axis_of

_VIEWS = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})


class _Simplifier:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter, self._graph = rewriter, rewriter.graph

    @cached_property
    def _contents(self) -> Mapping[Value, Array]:
        return infer_types(self._graph)

    def __call__(self, node: Node) -> bool:
        if kind(node) == "GatherND" and not node.attrs.get("batch_dims"):
            return any(self._rewrite(node, *found) for found in self._by_pairs(node))
        if kind(node) == "Gather" and node.attrs.get("axis", 0) == 0:
            return any(self._rewrite(node, *found) for found in self._by_offsets(node))
        return False

    def _by_pairs(self, node: Node) -> Iterator[tuple[Value, Value]]:
        """`GatherND(x, stack(rows, columns))`"""
        x, stack = node.input(0), node.input(1).producer
        if not (stack and kind(stack) == "Concat" and len(stack.inputs) == 2):
            return
        rows, columns = (_before_stacking(stack.input(i), stack.output) for i in (0, 1))
        if rows and columns and self._numbers_rows(rows, x):
            yield x, columns

    def _by_offsets(self, node: Node) -> Iterator[tuple[Value, Value]]:
        """`Gather(flatten(x), rows * width + columns)`"""
        flat = node.input(0)
        if not flat.producer or kind(flat.producer) not in _VIEWS:
            return
        x = flat.producer.input(0)
        if not x.shape or len(x.shape) < 2:
            return
        if flat.shape != (x.shape[0] * x.shape[1], *(x.shape[2:] or [1])):
            return
        for offsets, columns in _operands("Add", node.input(1)):
            for rows, width in _operands("Mul", offsets):
                if (
                    rows.rank == node.input(1).rank
                    and self._numbers_rows(rows, x)
                    and self._number(width) == x.shape[1]
                    and self._stays_in_row(columns, x.shape[1])
                ):
                    yield x, columns

    def _rewrite(self, node: Node, x: Value, columns: Value) -> bool:
        if not (x.shape and columns.shape) or any(map(self._rewriter.assigns_to, (x, columns))):
            return False
        if columns.shape[0] == x.shape[0] and node.output.shape == (*columns.shape, *x.shape[2:]):
            own = add_before(self._rewriter, node, "Unsqueeze", columns, self._axes(-1))
            self._rewriter.replace(node, "GatherND", [x, own], batch_dims=1)
            return True
        if x.rank != 2 or columns.shape[0] != 1:
            return False
        shape = (x.shape[0], *columns.shape[1:])
        if node.output.shape != (shape if kind(node) == "GatherND" else (*shape, 1)):
            return False
        shared = add_before(self._rewriter, node, "Squeeze", columns, self._axes(0))
        if kind(node) == "GatherND":
            self._rewriter.replace(node, "Gather", [x, shared], axis=1)
        else:
            picked = add_before(self._rewriter, node, "Gather", x, shared, axis=1)
            self._rewriter.replace(node, "Unsqueeze", [picked, self._axes(-1)])
        return True

    def _numbers_rows(self, rows: Value, x: Value) -> bool:
        """Whether `rows` is 0, 1, 2 ... along its first axis, one for each row of `x`."""
        if not (x.shape and rows.shape) or rows.dtype != INT64:
            return False
        if rows.shape != (x.shape[0], *[1] * (len(rows.shape) - 1)):
            return False
        return self._range_of(rows) == (0, 1)

    def _stays_in_row(self, columns: Value, width: Dim) -> bool:
        search = columns.producer
        if not columns.shape:
            return False
        if search and kind(search) in ("ArgMax", "ArgMin") and (among := search.input(0).shape):
            return among[axis_of(search, len(among))] == width
        # If all rows share their columns, one that is too large is out of range in the last row. So
        # the model fails with or without the rewrite.
        bounds = self._range_of(columns)
        return columns.shape[0] == 1 and all(d is not None and is_nonnegative(d) for d in bounds)

    def _range_of(self, value: Value) -> tuple[Dim | None, Dim | None]:
        """The start and step of the Range that the value is a view of."""
        while value.producer and kind(value.producer) in _VIEWS:
            value = value.producer.input(0)
        if not value.producer or kind(value.producer) != "Range":
            return None, None
        return self._number(value.producer.input(0)), self._number(value.producer.input(2))

    def _number(self, value: Value) -> Dim | None:
        content = self._contents.get(value, value.constant)
        return None if content is None or content.size != 1 else content.item()

    def _axes(self, axis: int) -> Value:
        return self._graph.new_constant("axes", np.array([axis], INT64))


def _operands(op_type: str, value: Value) -> Iterator[tuple[Value, Value]]:
    if value.producer and kind(value.producer) == op_type:
        yield value.producer.input(0), value.producer.input(1)
        yield value.producer.input(1), value.producer.input(0)


def _before_stacking(part: Value, stack: Value) -> Value | None:
    """The index of the same rank that was broadcast and given a last axis to make `part`."""
    if not (stack.shape and part.producer and kind(part.producer) in _VIEWS):
        return None
    index = part.producer.input(0)
    if index.shape != stack.shape[:-1] or part.shape != (*stack.shape[:-1], 1):
        return None
    if index.producer and kind(index.producer) == "Expand":
        index = index.producer.input(0)
    return index if index.rank == len(stack.shape) - 1 else None


ROW_GATHERS = Pass("row_gathers", _Simplifier)
