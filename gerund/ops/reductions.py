"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gerund.graph import Array, Node, Shape, Symbol
from gerund.graph.dtypes import BOOL, INT64
from gerund.ops.core.cuts import along_other_axes
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    NUMBER_TYPES,
    axis_of,
    expect_single,
    normal_axis,
    operands,
    replaced,
    typed,
    unknown_shape,
)

_Axes = tuple[int, ...]


def reduce_axes(node: Node, x: Operand, axes: Operand | None = None) -> _Axes:
    """The axes that a Reduce operator combines, sorted; empty if it combines none."""
    listed = axes.integers() if axes else node.attrs.get("axes")
    if listed:
        return tuple(sorted({normal_axis(axis, len(x.shape)) for axis in listed}))
    return () if node.attrs.get("noop_with_empty_axes", 0) else tuple(range(len(x.shape)))


def keeps_dims(node: Node) -> bool:
    return bool(node.attrs.get("keepdims", 1))


def _reduce_shape(node: Node, x: Operand, axes: Operand | None = None) -> Shape:
    if axes and axes.value is None and axes.shape != (0,):
        if keeps_dims(node):
            return tuple(1 if dim == 1 else Symbol.unknown() for dim in x.shape)
        if axes.shape in ((), (1,)):
            return unknown_shape(len(x.shape) - 1)
    reduced = reduce_axes(node, x, axes)
    if keeps_dims(node):
        return tuple(1 if axis in reduced else dim for axis, dim in enumerate(x.shape))
    return tuple(dim for axis, dim in enumerate(x.shape) if axis not in reduced)


def _kept_axis_cuts(node: Node, x: Operand, reduced: _Axes) -> Iterator[Cut]:
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    return (Cut((axis,), axis if keeps_dims(node) else new) for new, axis in enumerate(kept))


def _reduce_cuts(node: Node, x: Operand, axes: Operand | None = None) -> Iterator[Cut]:
    return _kept_axis_cuts(node, x, reduce_axes(node, x, axes))


def _position_cuts(node: Node, x: Operand) -> Iterator[Cut]:
    return _kept_axis_cuts(node, x, (axis_of(node, len(x.shape)),))


def _running_axis(node: Node, x: Operand, axis: Operand) -> _Axes:
    return (normal_axis(axis.integers()[0], len(x.shape)),)


def _extremes(x: Array) -> tuple[Any, Any]:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (False, True) if x.dtype == BOOL else (-np.inf, np.inf)


def _sum(x: Array, axes: _Axes) -> Any:
    # numpy adds pairwise only along the innermost axis, so float32 would drift along the others.
    return np.sum(x, axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


def mean(x: Array, axes: _Axes) -> Array:
    """The mean in the type of `x`, with the reduced axes kept. That of nothing is 0."""
    count = max(1, math.prod(x.shape[axis] for axis in axes))
    return np.asarray(_sum(x, axes) / count).astype(x.dtype)


def _log_sum_exp(x: Array, axes: _Axes) -> Any:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    peak = x.max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    return np.log(_sum(np.exp(x - peak), axes)) + peak


def _reduction(name: str, combine: Callable[[Array, _Axes], Any]) -> Operator:
    def kernel(node: Node, x: Array, axes: Array | None = None) -> Array:
        reduced = reduce_axes(node, *operands(x, axes))
        result = np.asarray(combine(x, reduced)).astype(x.dtype)
        return result if keeps_dims(node) else result.squeeze(reduced)

    allowed = NUMBER_TYPES | {BOOL} if name in ("ReduceMax", "ReduceMin") else NUMBER_TYPES
    return Operator(
        name, _reduce_shape, kernel, typed(allowed, indices=(1,)), (1,), cut=_reduce_cuts
    )


def _position_shape(node: Node, x: Operand) -> Shape:
    axis = axis_of(node, len(x.shape))
    if x.shape[axis] == 0:
        raise ValueError(f"axis {axis} is empty, so it has no extreme")
    return replaced(x.shape, axis, 1) if keeps_dims(node) else replaced(x.shape, axis)


def _position(name: str, find: Callable[..., Any]) -> Operator:
    def kernel(node: Node, x: Array) -> Any:
        axis = axis_of(node, x.ndim)
        if node.attrs.get("select_last_index", 0):
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=keeps_dims(node))
        return find(x, axis, keepdims=keeps_dims(node))

    return Operator(
        name, _position_shape, kernel, typed(NUMBER_TYPES, result=INT64), cut=_position_cuts
    )


def _running_shape(node: Node, x: Operand, axis: Operand) -> Shape:
    expect_single(axis, "axis")
    return x.shape


def _running(name: str, combine: np.ufunc) -> Operator:
    def kernel(node: Node, x: Array, axis: Array) -> Array:
        along = normal_axis(axis.item(), x.ndim)
        direction = -1 if node.attrs.get("reverse", 0) else 1
        totals = combine.accumulate(np.moveaxis(x, along, 0)[::direction], dtype=x.dtype)
        if node.attrs.get("exclusive", 0):
            totals = np.concatenate([np.full_like(totals[:1], combine.identity), totals[:-1]])
        return np.moveaxis(totals[::direction], 0, along)

    return Operator(
        name,
        _running_shape,
        kernel,
        typed(NUMBER_TYPES, indices=(1,)),
        cut=along_other_axes(_running_axis),
    )


OPERATORS = (
    _reduction("ReduceL1", lambda x, axes: _sum(np.abs(x), axes)),
    _reduction("ReduceL2", lambda x, axes: np.sqrt(_sum(x * x, axes))),
    _reduction("ReduceLogSum", lambda x, axes: np.log(_sum(x, axes))),
    _reduction("ReduceLogSumExp", _log_sum_exp),
    _reduction("ReduceMax", lambda x, axes: x.max(axes, keepdims=True, initial=_extremes(x)[0])),
    _reduction("ReduceMean", mean),
    _reduction("ReduceMin", lambda x, axes: x.min(axes, keepdims=True, initial=_extremes(x)[1])),
    _reduction("ReduceProd", lambda x, axes: x.prod(axes, keepdims=True)),
    _reduction("ReduceSum", _sum),
    _reduction("ReduceSumSquare", lambda x, axes: _sum(x * x, axes)),
    _position("ArgMax", np.argmax),
    _position("ArgMin", np.argmin),
    _running("CumSum", np.add),
    _running("CumProd", np.multiply),
)
