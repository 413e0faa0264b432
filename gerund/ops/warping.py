"""Operators that read an image between its pixels."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape, Symbol
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.ops.convolution import conv_shape
from gerund.ops.core.cuts import leading_cuts
from gerund.ops.core.operator import Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    FLOATS,
    choice,
    exact_quotient,
    expect_dtype,
    expect_rank,
    expect_shape,
)
from gerund.ops.core.windows import conv_window, groups
from gerund.ops.normalization import per_channel
from gerund.ops.resize import cubic_weights

# Along one axis: the indices to read, each with its weight. Both are [batch, *points].
_Neighbours = list[tuple[Array, Array]]


def _neighbours(position: Array, mode: str) -> _Neighbours:
    if mode == "nearest":
        return [(np.rint(position), np.ones_like(position))]
    low = np.floor(position)
    if mode == "linear":
        return [(low, 1 - (position - low)), (low + 1, position - low)]
    return [(low + i, cubic_weights(np.abs(low + i - position), -0.75)) for i in range(-1, 3)]


def _blend(x: Array, axes: Sequence[_Neighbours]) -> Array:
    """[batch, channel, *points] from [batch, channel, *image], which is zero outside."""
    points = axes[0][0][0].shape
    sample = np.arange(len(x)).reshape(-1, *(1,) * (len(points) - 1))
    pixels = np.moveaxis(x, 1, -1)
    total = np.zeros((*points, x.shape[1]), np.result_type(x, axes[0][0][1]))
    for corner in product(*axes):
        indices, weights = zip(*corner, strict=True)
        inside = np.all([(i >= 0) & (i < n) for i, n in zip(indices, x.shape[2:], strict=True)], 0)
        values = pixels[sample, *(np.where(inside, i, 0).astype(np.intp) for i in indices)]
        total += np.where(inside[..., None], values * np.prod(weights, 0)[..., None], 0)
    return np.moveaxis(total, -1, 1)


def _grid_shape(node: Node, x: Operand, grid: Operand) -> Shape:
    expect_rank(x.shape, 3, "the input", or_more=True)
    spatial = len(x.shape) - 2
    expect_shape(
        grid, (x.shape[0], *(Symbol.unknown() for _ in range(spatial)), spatial), "the grid"
    )
    return x.shape[:2] + grid.shape[1:-1]


def _grid_dtype(node: Node) -> DType:
    expect_dtype(node, FLOAT_TYPES, 1)
    return dtype_of(node)


def _grid_neighbours(node: Node, share: Array, size: int) -> _Neighbours:
    mode = choice(node, "mode", "linear", "nearest", "cubic", "bilinear", "bicubic")
    mode = mode.removeprefix("bi")
    padding = choice(node, "padding_mode", "zeros", "border", "reflection")
    low, span = (0, size - 1) if node.attrs.get("align_corners", 0) else (-0.5, size)

    def inward(position: Array) -> Array:
        if padding == "reflection" and span:
            position = low + span - np.abs((position - low) % (2 * span) - span)
        return position if padding == "zeros" else np.clip(position, 0, size - 1)

    position = (share + 1) * span / 2 + low
    if mode == "cubic":
        return [(inward(index), weight) for index, weight in _neighbours(position, mode)]
    return _neighbours(inward(position), mode)


def _grid_sample(node: Node, x: Array, grid: Array) -> Array:
    # The grid lists its coordinates from the last axis to the first.
    pairs = zip(np.moveaxis(grid, -1, 0)[::-1], x.shape[2:], strict=True)
    return _blend(x, [_grid_neighbours(node, share, size) for share, size in pairs])


def _deformed_shape(
    node: Node,
    x: Operand,
    weights: Operand,
    offset: Operand,
    bias: Operand | None = None,
    mask: Operand | None = None,
) -> Shape:
    shape, parts = conv_shape(node, x, weights, bias), node.attrs.get("offset_group", 1)
    exact_quotient(x.shape[1], parts, "the channel count")
    taps: Any = parts * math.prod(weights.shape[2:])
    expect_shape(offset, (shape[0], taps * len(shape[2:]), *shape[2:]), "offset")
    expect_shape(mask, (shape[0], taps, *shape[2:]), "the mask")
    return shape


def _deformed_conv(
    node: Node,
    x: Array,
    weights: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
) -> Array:
    window, parts = conv_window(node, x.shape, weights.shape), node.attrs.get("offset_group", 1)
    spatial, count, taps = x.ndim - 2, groups(node), math.prod(window.kernel)
    # Each offset group is sampled as an image of its own.
    images = x.reshape(len(x) * parts, x.shape[1] // parts, *x.shape[2:])
    shifts = offset.reshape(len(images), *window.kernel, spatial, *window.output)
    grid = np.indices(window.kernel + window.output, sparse=True)
    axes = []
    for i, shift in enumerate(np.moveaxis(shifts, spatial + 1, 0)):
        rest = (
            grid[i] * window.dilations[i] + grid[spatial + i] * window.strides[i] - window.begin[i]
        )
        axes.append(_neighbours(rest.astype(x.dtype) + shift, "linear"))
    columns = _blend(images, axes)
    if mask is not None:
        columns = columns * mask.reshape(len(images), 1, *columns.shape[2:])
    depth = weights.shape[1] * taps
    columns = columns.reshape(len(x), count, depth, math.prod(window.output))
    result = weights.reshape(count, len(weights) // count, depth) @ columns
    result = result.reshape(len(x), len(weights), *window.output)
    return np.asarray(result if bias is None else result + per_channel(bias, x.ndim))


OPERATORS = (
    Operator("GridSample", _grid_shape, _grid_sample, _grid_dtype, cut=leading_cuts),
    Operator("DeformConv", _deformed_shape, _deformed_conv, FLOATS),
)
