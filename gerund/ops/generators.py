"""Operators that make a tensor from a description."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape, Symbol
from gerund.graph.dtypes import FLOAT32, LARGEST_WHOLE_FLOAT
from gerund.graph.traced import most
from gerund.ops.core.cuts import result_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    INDEX_TYPES,
    NUMBERS,
    dtype_attribute,
    expect_dtype,
    expect_rank,
    operands,
    single,
    sizes_of,
    static,
    vector,
)


def fill_value(node: Node) -> Array:
    """ConstantOfShape's element, as a scalar."""
    value: Array = node.attrs.get("value", np.zeros((), FLOAT32))
    return value.reshape(())


def _filled_dtype(node: Node) -> DType:
    expect_dtype(node, INDEX_TYPES, 0)
    value: Array = node.attrs.get("value", np.zeros((), FLOAT32))
    return value.dtype


def _filled_shape(node: Node, shape: Operand) -> Shape:
    fill_value(node)
    return sizes_of(vector(shape, "the shape"))


def _whole(number: Any) -> Any:
    """A float as the integer that it is, if it is one, so that a traced bound stays traced."""
    if isinstance(number, float) and number.is_integer() and abs(number) <= LARGEST_WHOLE_FLOAT:
        return int(number)
    return number


def _range_shape(node: Node, start: Operand, limit: Operand, delta: Operand) -> Shape:
    first, last, step = single(start, "start"), single(limit, "limit"), single(delta, "delta")
    if step == 0:
        raise ValueError("delta is 0, so the range would never end")
    if start.value is None or limit.value is None or delta.value is None:
        return (Symbol.unknown(),)
    if Symbol in (type(first), type(last), type(step)):
        span = last - first
        certain = step == 1 and (span.is_nonnegative if isinstance(span, Symbol) else span >= 0)
        return (span if certain else Symbol.unknown(),)
    first, last, step = map(_whole, (first, last, step))
    if all(isinstance(bound, int) for bound in (first, last, step)):
        return (most(*static((-((first - last) // step), 0))),)
    return (max(math.ceil((float(last) - float(first)) / float(step)), 0),)


def _range(node: Node, start: Array, limit: Array, delta: Array) -> Array:
    (count,) = _range_shape(node, *operands(start, limit, delta))
    steps = np.arange(int(count)).astype(start.dtype)
    return np.asarray(start.reshape(()) + steps * delta.reshape(()))


def _eye_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input")
    return x.shape


def _filled_cuts(node: Node, shape: Operand) -> Iterator[Cut]:
    return (Cut((), axis, shape_input=0) for axis in range(len(result_shape(node))))


OPERATORS = (
    Operator(
        "ConstantOfShape",
        _filled_shape,
        lambda node, shape: np.full(shape.ravel().tolist(), fill_value(node)),
        _filled_dtype,
        (0,),
        cut=_filled_cuts,
    ),
    Operator("Range", _range_shape, _range, NUMBERS, (0, 1, 2)),
    Operator(
        "EyeLike",
        _eye_shape,
        lambda node, x: np.eye(len(x), x.shape[1], node.attrs.get("k", 0), np.float32),
        dtype_attribute(),
    ),
)
