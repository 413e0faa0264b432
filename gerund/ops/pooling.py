"""Maxima, means and norms over windows."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import FLOAT_TYPES, INT64
from gerund.ops.core.cuts import along_other_axes
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    FLOATS,
    NUMBER_TYPES,
    common_dtype,
    expect_rank,
    expect_shape,
    operands,
    required,
    sizes_of,
    static,
    typed,
    vector,
)
from gerund.ops.core.windows import Window, padded, pool_window, sliding_sizes, spread_sizes, taps
from gerund.ops.indexing import checked_indices
from gerund.ops.reductions import mean


def _pool_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 3, "the input", or_more=True)
    return x.shape[:2] + sliding_sizes(node, x.shape[2:], required(node, "kernel_shape"))


def _tap_values(x: Array, window: Window, fill: object) -> list[Array]:
    source = padded(x, window, fill)
    return [source[tap] for tap in taps(window, window.output)]


def _max_pool_dtype(node: Node) -> list[DType]:
    return [common_dtype(node, allowed=NUMBER_TYPES), INT64]


def _max_pool(node: Node, x: Array) -> list[Array]:
    window = pool_window(node, x.shape)
    values = _tap_values(x, window, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    peaks = reduce(np.maximum, values)
    if not any(node.outputs[1:]):
        return [peaks]
    if node.attrs.get("storage_order", 0):
        offsets = np.arange(x.size).reshape(x.shape[:2] + x.shape[:1:-1])
        offsets = offsets.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    else:
        offsets = np.arange(x.size).reshape(x.shape)
    found = np.full(peaks.shape, -1)
    for value, offset in zip(values, _tap_values(offsets, window, -1), strict=True):
        found = np.where((found < 0) & ((value == peaks) | np.isnan(value)), offset, found)
    return [peaks, found]


def average_divisors(node: Node, sizes: Shape, window: Window) -> list[Array]:
    """For each spatial axis, how many taps of each window count; their product divides its sum."""
    counts = []
    for size, kernel, stride, dilation, begin, end, output in zip(sizes, *window, strict=True):
        positions = np.arange(output)[:, None] * stride + np.arange(kernel) * dilation - begin
        low, high = (-begin, size + end) if node.attrs.get("count_include_pad", 0) else (0, size)
        counts.append(((positions >= low) & (positions < high)).sum(1))
    return counts


def _average_pool(node: Node, x: Array) -> Any:
    window = pool_window(node, x.shape)
    divisor = reduce(np.multiply.outer, average_divisors(node, x.shape[2:], window))
    return reduce(np.add, _tap_values(x, window, 0)) / np.maximum(divisor, 1).astype(x.dtype)


def _lp_pool(node: Node, x: Array) -> Any:
    p = node.attrs.get("p", 2)
    return reduce(np.add, _tap_values(np.abs(x) ** p, pool_window(node, x.shape), 0)) ** (1 / p)


def _global_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    return x.shape[:2] + (1,) * (len(x.shape) - 2)


def _global(name: str, pool: Callable[[Node, Array, tuple[int, ...]], Any]) -> Operator:
    return Operator(
        name,
        _global_shape,
        lambda node, x: pool(node, x, tuple(range(2, x.ndim))),
        FLOATS,
        cut=along_other_axes(lambda node, x: range(2, len(x.shape))),
    )


def _global_lp(node: Node, x: Array, axes: tuple[int, ...]) -> Any:
    p = node.attrs.get("p", 2)
    return (np.abs(x) ** p).sum(axes, keepdims=True) ** (1 / p)


def _unpool_shape(node: Node, x: Operand, indices: Operand, shape: Operand | None = None) -> Shape:
    expect_rank(x.shape, 3, "the input", or_more=True)
    expect_shape(indices, x.shape, "indices")
    if shape:
        return sizes_of(vector(shape, "output_shape"))
    return x.shape[:2] + spread_sizes(node, x.shape[2:], required(node, "kernel_shape"))


def _unpool(node: Node, x: Array, indices: Array, shape: Array | None = None) -> Array:
    sizes = static(_unpool_shape(node, *operands(x, indices, shape)))
    result = np.zeros(math.prod(sizes), x.dtype)
    result[checked_indices(indices, result.size)] = x
    return result.reshape(sizes)


def _pool_cuts(node: Node, x: Operand) -> Iterator[Cut]:
    # MaxPool's indices count through the whole tensor.
    if not any(node.outputs[1:]):
        yield from (Cut((0,), 0), Cut((1,), 1))
        if not node.attrs.get("ceil_mode"):
            yield Cut((2,), 2, halo=True)


OPERATORS = (
    Operator("MaxPool", _pool_shape, _max_pool, _max_pool_dtype, cut=_pool_cuts),
    Operator("AveragePool", _pool_shape, _average_pool, FLOATS, cut=_pool_cuts),
    Operator("LpPool", _pool_shape, _lp_pool, FLOATS, cut=_pool_cuts),
    _global("GlobalAveragePool", lambda node, x, axes: mean(x, axes)),
    _global("GlobalMaxPool", lambda node, x, axes: x.max(axes, keepdims=True, initial=-np.inf)),
    _global("GlobalLpPool", _global_lp),
    Operator("MaxUnpool", _unpool_shape, _unpool, typed(FLOAT_TYPES, indices=(1, 2)), (2,)),
)
