"""Operators that pick elements by their values."""

import math
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape, Symbol
from gerund.graph.dtypes import BOOL, INT64, STRING
from gerund.ops.core.cuts import along_other_axes
from gerund.ops.core.operator import Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    INDEX_TYPES,
    NUMBER_TYPES,
    axis_of,
    below,
    common_dtype,
    expect_dtype,
    expect_rank,
    operands,
    replaced,
    required,
    single,
    typed,
)
from gerund.ops.indexing import checked_indices


def _top_shape(node: Node, x: Operand, k: Operand | None = None) -> Shape:
    axis = axis_of(node, len(x.shape), -1)
    count = single(k, "k") if k else required(node, "k")
    if below(count, 0) or below(x.shape[axis] - count, 0):
        raise ValueError(f"k is {count}, but the axis has {x.shape[axis]} elements")
    return replaced(x.shape, axis, count)


def _top_dtype(node: Node) -> list[DType]:
    expect_dtype(node, INDEX_TYPES, 1)
    return [common_dtype(node, (0,), NUMBER_TYPES), INT64]


def _top(node: Node, x: Array, k: Array | None = None) -> list[Array]:
    axis = axis_of(node, x.ndim, -1)
    count = int(_top_shape(node, *operands(x, k))[axis])
    if node.attrs.get("largest", 1):
        # Sorting the reversed axis puts the lower index first among equals, with no negation.
        order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, "stable"), axis)
    else:
        order = np.argsort(x, axis, "stable")
    indices = order.take(np.arange(count), axis)
    return [np.take_along_axis(x, indices, axis), indices]


def _nonzero(node: Node, x: Array) -> Array:
    return np.argwhere(x).T


def _variable_shape(node: Node, x: Operand) -> Shape:
    """The input with an unknown size along `axis`, or flattened if there is no axis."""
    if "axis" not in node.attrs:
        return (Symbol.unknown(),)
    return replaced(x.shape, axis_of(node, len(x.shape)), Symbol.unknown())


def _compress_shape(node: Node, x: Operand, condition: Operand) -> Shape:
    expect_rank(condition.shape, 1, "the condition")
    return _variable_shape(node, x)


def _compress_dtype(node: Node) -> DType:
    expect_dtype(node, frozenset({BOOL}), 1)
    return dtype_of(node)


def _compress(node: Node, x: Array, condition: Array) -> Array:
    _compress_shape(node, *operands(x, condition))
    axis = node.attrs.get("axis")
    size = x.size if axis is None else x.shape[axis]
    return np.asarray(x.take(checked_indices(np.flatnonzero(condition), size), axis))


def _unique_shape(node: Node, x: Operand) -> list[Shape]:
    shape, axis = _variable_shape(node, x), node.attrs.get("axis")
    count = shape[axis or 0]
    inverse: Any = math.prod(x.shape) if axis is None else x.shape[axis]
    return [shape, (count,), (inverse,), (count,)][: len(node.outputs)]


def _unique(node: Node, x: Array) -> list[Array]:
    if x.dtype == STRING:
        # numpy cannot compare rows of objects, so each string's place in order stands for it.
        texts, places = np.unique(x, return_inverse=True)
        values, *others = _unique(node, places.reshape(x.shape))
        return [texts[values], *others]
    axis = axis_of(node, x.ndim) if "axis" in node.attrs else None
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    if node.attrs.get("sorted", 1):
        return [values, first, inverse.ravel(), counts]
    order = np.argsort(first)
    return [values.take(order, axis), first[order], order.argsort()[inverse.ravel()], counts[order]]


OPERATORS = (
    Operator(
        "TopK",
        _top_shape,
        _top,
        _top_dtype,
        (1,),
        cut=along_other_axes(lambda node, x, *_: [axis_of(node, len(x.shape), -1)]),
    ),
    Operator(
        "NonZero",
        lambda node, x: (len(x.shape), Symbol.unknown()),
        _nonzero,
        typed(result=INT64),
        data_dependent=True,
    ),
    Operator("Compress", _compress_shape, _compress, _compress_dtype, data_dependent=True),
    Operator(
        "Unique",
        _unique_shape,
        _unique,
        lambda node: [dtype_of(node), INT64, INT64, INT64],
        data_dependent=True,
    ),
)
