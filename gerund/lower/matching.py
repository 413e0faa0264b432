"""Small questions that patterns ask of nodes."""

import math

import numpy as np

from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES


def scalar_of(value: Value | None) -> float | None:
    """The number in a float constant with one element."""
    if value is None or value.constant is None or value.dtype not in FLOAT_TYPES:
        return None
    return float(value.constant.item()) if value.constant.size == 1 else None


def with_scalar(node: Node) -> tuple[Value, float] | None:
    """A binary node's tensor and its scalar constant, which is second unless order is free."""
    orders = ((0, 1), (1, 0)) if node.op_type in ("Add", "Mul") else ((0, 1),)
    for first, second in orders:
        tensor, number = node.input(first), scalar_of(node.input(second))
        if number is not None and tensor.rank is not None and tensor.rank == node.output.rank:
            return tensor, number
    return None


def scaling(node: Node) -> tuple[Value, float] | None:
    """What a Mul or Div scales and by how much, if the factor can safely move elsewhere."""
    found = with_scalar(node) if node.op_type in ("Mul", "Div") else None
    if found is None or not 1e-6 <= abs(found[1]) <= 1e6:
        return None
    return found if node.op_type == "Mul" else (found[0], 1 / found[1])


def permutation(transpose: Node) -> tuple[int, ...] | None:
    rank = transpose.input(0).rank
    return None if rank is None else tuple(transpose.attrs.get("perm", range(rank)[::-1]))


def stand_in(like: Value) -> Value:
    """A value of the same type, in no graph, for a result inside one ONNX operator."""
    return Value(like.name, like.dtype, like.shape)


def step(op_type: str, *inputs: Value, output: Value) -> Node:
    """A part of one ONNX operator, spelled as a node for `build_expression`."""
    return Node(op_type, output.name, inputs, [output])


def scaled(value: Value, factor: float, steps: list[Node]) -> Value:
    """Append to `steps` what multiplies the value by a factor."""
    if math.isclose(factor, 1, rel_tol=1e-9):
        return value
    is_wide = value.dtype is not None and value.dtype.itemsize > 4
    constant = Value("factor", constant=np.asarray(factor, value.dtype if is_wide else FLOAT32))
    steps.append(step("Mul", value, constant, output=stand_in(value)))
    return steps[-1].output
