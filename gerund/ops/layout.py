"""Relayout, which lowering puts where a tensor has to lie differently in memory."""

from gerund.graph import Array, Node, Shape
from gerund.ops.core.operator import Operand, Operator


def _same_shape(node: Node, x: Operand) -> Shape:
    return x.shape


def _same_tensor(node: Node, x: Array) -> Array:
    return x


# Not a view: the output's `layout` differs from the input's, so the bytes move.
OPERATORS = (Operator("Relayout", _same_shape, _same_tensor),)
