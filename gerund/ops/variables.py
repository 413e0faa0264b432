"""Session variables. The planner gives these their effects; here they only pass values on."""

from typing import NoReturn

from gerund.graph import Array, DType, Node, Shape, format_shape, is_static
from gerund.ops.core.operator import Operand, Operator, dtype_of


def _variable_shape(node: Node) -> Shape:
    return tuple(node.attrs["initial"].shape)


def _variable_dtype(node: Node) -> DType:
    initial: Array = node.attrs["initial"]
    return initial.dtype


def _read(node: Node) -> NoReturn:
    raise ValueError("only a session can read a variable")


def _assign_shape(node: Node, variable: Operand, value: Operand) -> Shape:
    if dtype_of(node, 0) != dtype_of(node, 1) or (
        is_static(value.shape) and value.shape != variable.shape
    ):
        raise ValueError(
            f"cannot assign {dtype_of(node, 1)}{format_shape(value.shape)} "
            f"to a variable of {dtype_of(node, 0)}{format_shape(variable.shape)}"
        )
    return variable.shape


OPERATORS = (
    # Attributes: `variable`, the name that a session's graphs share, and the array `initial`.
    Operator("Variable", _variable_shape, _read, _variable_dtype, effect=True),
    # Overwrites input 0, a variable, with input 1. The output is that variable.
    Operator("Assign", _assign_shape, lambda node, variable, value: value, effect=True),
    # The input as it is now, safe from a later Assign.
    Operator("Snapshot", lambda node, x: x.shape, lambda node, x: x, view=True),
)
