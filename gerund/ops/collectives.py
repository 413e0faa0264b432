"""Operators that move tensors between ranks. Every rank of a model runs the same ones in turn."""

from typing import NoReturn

from gerund.graph import Array, Node, Shape
from gerund.ops.core.operator import DTypeRule, Operand, Operator, ShapeRule, dtype_of
from gerund.ops.core.rules import (
    agreed,
    axis_of,
    dtype_attribute,
    exact_quotient,
    replaced,
    required,
    same_shape,
    sizes_of,
    typed,
    vector,
)


def _gathered_shape(node: Node, x: Operand, parts: Operand | None = None) -> Shape:
    """`parts` lists each rank's size along the axis. Without it, all are as large as this one."""
    axis, count = axis_of(node, len(x.shape)), required(node, "rank_count")
    if parts is None:
        return sizes_of(replaced(x.shape, axis, x.shape[axis] * count))
    sizes = sizes_of(vector(parts, "the parts' sizes"))
    agreed(len(sizes), count, "the number of parts and rank_count")
    return replaced(x.shape, axis, sum(sizes))


def _scattered_shape(node: Node, x: Operand) -> Shape:
    axis = axis_of(node, len(x.shape))
    part = exact_quotient(x.shape[axis], required(node, "rank_count"), "the axis")
    return replaced(x.shape, axis, part)


def _needs_ranks(node: Node, *inputs: Array | None) -> NoReturn:
    raise NotImplementedError("a collective runs only as a task of a loaded model")


def _collective(
    name: str, shape: ShapeRule, dtype: DTypeRule = dtype_of, needs: tuple[int, ...] = ()
) -> Operator:
    return Operator(name, shape, _needs_ranks, dtype, needs, effect=True)


OPERATORS = (
    _collective("AllReduce", same_shape),
    _collective("AllGather", _gathered_shape, typed(indices=(1,)), (1,)),
    _collective("Broadcast", same_shape),
    _collective("ReduceScatter", _scattered_shape),
    # Ranks other than the root get zeros.
    _collective("Reduce", same_shape),
    # Only the `source` rank sends. The output is empty.
    _collective("Send", lambda node, x: (0,)),
    # Its input is the shape to expect. Ranks other than `destination` get zeros.
    _collective(
        "Receive",
        lambda node, shape: sizes_of(vector(shape, "the shape")),
        dtype_attribute(name="element_type"),
        (0,),
    ),
)

COLLECTIVES = frozenset(operator.name for operator in OPERATORS)


def is_collective(node: Node) -> bool:
    return node.op_type in COLLECTIVES and not node.domain
