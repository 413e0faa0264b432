"""Operators that read or write at positions that a tensor gives."""

import math
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, Dim, Node, Shape, Symbol, format_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    agreed,
    axis_of,
    choice,
    expect_rank,
    expect_shape,
    moving,
    replaced,
    typed,
)

_COMBINERS = MappingProxyType(
    {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
)


def index_error(index: int, size: int) -> IndexError:
    return IndexError(f"index {index} is outside the range [{-size}, {size - 1}]")


def checked_indices(indices: Array, size: int) -> Array:
    outside = (indices < -size) | (indices >= size)
    if outside.any():
        raise index_error(int(np.extract(outside, indices)[0]), size)
    return indices


def _gather_shape(node: Node, x: Operand, indices: Operand) -> Shape:
    return replaced(x.shape, axis_of(node, len(x.shape)), *indices.shape)


def _gather(node: Node, x: Array, indices: Array) -> Any:
    axis = axis_of(node, x.ndim)
    return x[(slice(None),) * axis + (checked_indices(indices, x.shape[axis]), ...)]


def _exceeds(a: Dim, b: Dim) -> bool:
    return not isinstance(a, Symbol) and not isinstance(b, Symbol) and a > b


def _gather_elements_shape(node: Node, x: Operand, indices: Operand) -> Shape:
    axis = axis_of(node, len(x.shape))
    expect_rank(indices.shape, len(x.shape), "indices")
    if any(map(_exceeds, replaced(indices.shape, axis), replaced(x.shape, axis))):
        raise ValueError(
            f"indices {format_shape(indices.shape)} reach past data {format_shape(x.shape)}"
        )
    return indices.shape


def _element_positions(node: Node, x: Array, indices: Array) -> tuple[Array, ...]:
    axis = axis_of(node, x.ndim)
    grid: list[Array] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = checked_indices(indices, x.shape[axis])
    return tuple(grid)


def _scatter_elements_shape(node: Node, x: Operand, indices: Operand, updates: Operand) -> Shape:
    expect_shape(updates, _gather_elements_shape(node, x, indices), "updates")
    return x.shape


def _gather_nd_shape(node: Node, x: Operand, indices: Operand) -> Shape:
    batch = node.attrs.get("batch_dims", 0)
    if not 0 <= batch < len(indices.shape):
        raise ValueError(f"batch_dims {batch} does not fit indices {format_shape(indices.shape)}")
    depth = int(indices.shape[-1])
    expect_rank(x.shape, batch + depth, "data", or_more=True)
    for a, b in zip(x.shape[:batch], indices.shape, strict=False):
        agreed(a, b, "the batch sizes of data and indices")
    return indices.shape[:-1] + x.shape[batch + depth :]


class Slices(NamedTuple):
    """What the tuples of GatherND or ScatterND name: `number` runs of `length` elements."""

    number: int
    per_batch: int
    length: int
    # Of the axes that a tuple indexes.
    sizes: tuple[int, ...]

    def explain(self, index: int) -> str:
        return f"index {index} is outside the range of its axis in {format_shape(self.sizes)}"


def named_slices(node: Node, data: tuple[int, ...], indices: tuple[int, ...]) -> Slices:
    batch = node.attrs.get("batch_dims", 0)
    end = batch + indices[-1]
    return Slices(
        math.prod(indices[:-1]),
        math.prod(indices[batch:-1]),
        math.prod(data[end:]),
        data[batch:end],
    )


def _nd_positions(node: Node, x: Array, indices: Array) -> tuple[Array, ...]:
    """In `x[None]`, whose first axis gives even an empty tuple an index."""
    batch = node.attrs.get("batch_dims", 0)
    columns = np.moveaxis(indices, -1, 0)
    return (
        np.zeros(indices.shape[:-1], np.intp),
        *np.indices(indices.shape[:-1], sparse=True)[:batch],
        *(checked_indices(column, x.shape[batch + i]) for i, column in enumerate(columns)),
    )


def _scatter_nd_shape(node: Node, x: Operand, indices: Operand, updates: Operand) -> Shape:
    expect_shape(updates, _gather_nd_shape(node, x, indices), "updates")
    return x.shape


def _scatter_mean(x: Array, positions: tuple[Array, ...], updates: Array) -> Array:
    """The mean of each element with its updates, in a type wide enough for their sum."""
    exact = x.dtype.kind in "iu"
    totals, counts = x.astype(object if exact else np.float64), np.ones(x.shape, int)
    np.add.at(totals, positions, updates.astype(totals.dtype))
    np.add.at(counts, positions, 1)
    return np.asarray(totals // counts if exact else totals / counts).astype(x.dtype)


def _scatter(node: Node, x: Array, positions: tuple[Array, ...], updates: Array) -> Array:
    result = x.copy()
    reduction = choice(node, "reduction", "none", "mean", *_COMBINERS)
    if reduction == "mean":
        return _scatter_mean(x, positions, updates)
    if reduction == "none":
        result[positions] = updates
    else:
        _COMBINERS[reduction].at(result, positions, updates)
    return result


def _scatter_elements(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    return _scatter(node, x, _element_positions(node, x, indices), updates)


def _scatter_nd(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    return _scatter(node, x[None], _nd_positions(node, x, indices), updates)[0, ...]


_INDEXED = typed(indices=(1,))


def _gather_cuts(node: Node, x: Operand, indices: Operand) -> Iterator[Cut]:
    along, count = axis_of(node, len(x.shape)), len(indices.shape)
    yield from (Cut((None, axis), along + axis) for axis in range(count))
    for axis in range(len(x.shape)):
        if axis != along:
            yield Cut((axis, None), axis if axis < along else axis + count - 1)


def _element_cuts(node: Node, x: Operand, indices: Operand, *updates: Operand) -> Iterator[Cut]:
    for axis, (size, count) in enumerate(zip(x.shape, indices.shape, strict=True)):
        if axis != axis_of(node, len(x.shape)) and size == count:
            yield Cut((axis,) * len(node.inputs), axis)


def _gather_nd_cuts(node: Node, x: Operand, indices: Operand) -> Iterator[Cut]:
    batch = node.attrs.get("batch_dims", 0)
    for axis in range(len(indices.shape) - 1):
        yield Cut((axis if axis < batch else None, axis), axis)


OPERATORS = (
    Operator(
        "Gather",
        _gather_shape,
        _gather,
        _INDEXED,
        symbolic=moving(_gather),
        moves_data=True,
        cut=_gather_cuts,
    ),
    Operator(
        "GatherElements",
        _gather_elements_shape,
        lambda node, x, indices: x[_element_positions(node, x, indices)],
        _INDEXED,
        cut=_element_cuts,
    ),
    Operator(
        "GatherND",
        _gather_nd_shape,
        lambda node, x, indices: x[None][_nd_positions(node, x, indices)],
        _INDEXED,
        cut=_gather_nd_cuts,
    ),
    Operator("Scatter", _scatter_elements_shape, _scatter_elements, _INDEXED),
    Operator(
        "ScatterElements", _scatter_elements_shape, _scatter_elements, _INDEXED, cut=_element_cuts
    ),
    Operator("ScatterND", _scatter_nd_shape, _scatter_nd, _INDEXED),
)
