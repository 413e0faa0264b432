"""Operators on boxes."""

import math
from collections.abc import Iterator

import numpy as np

from gerund.graph import Array, Node, Shape, Symbol
from gerund.graph.dtypes import FLOAT_TYPES, INT64
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.rules import (
    FLOATS,
    choice,
    expect_rank,
    expect_shape,
    expect_single,
    operands,
    required,
    sizes_of,
    typed,
)
from gerund.ops.indexing import checked_indices


def _suppression_shape(
    node: Node, boxes: Operand, scores: Operand, *limits: Operand | None
) -> Shape:
    expect_rank(scores.shape, 3, "scores")
    expect_shape(boxes, (scores.shape[0], scores.shape[2], 4), "boxes")
    for limit in limits:
        expect_single(limit, "a threshold or count")
    return Symbol.unknown(), 3


def _survivors(low: Array, high: Array, order: Array, threshold: float) -> Iterator[int]:
    area = (high - low).prod(1)
    while len(order):
        best, order = order[0], order[1:]
        yield best
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(1)
        order = order[~(shared / (area[best] + area[order] - shared) > threshold)]


def _suppress(node: Node, boxes: Array, scores: Array, *limits: Array | None) -> Array:
    _suppression_shape(node, *operands(boxes, scores, *limits))
    most, overlap, least = (x if x is None else x.item() for x in (*limits, None, None, None)[:3])
    first, second = boxes[..., :2], boxes[..., 2:]
    if node.attrs.get("center_point_box", 0):
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for sample, kind in np.ndindex(scores.shape[:2]):
        order = np.argsort(-scores[sample, kind], kind="stable")
        if least is not None:
            order = order[scores[sample, kind, order] > least]
        survivors = _survivors(low[sample], high[sample], order, overlap or 0.0)
        selected += [
            (sample, kind, box) for _, box in zip(range(most or 0), survivors, strict=False)
        ]
    return np.array(selected, INT64).reshape(-1, 3)


def _bins(node: Node) -> tuple[int, int]:
    bins = node.attrs.get("output_height", 1), node.attrs.get("output_width", 1)
    if min(bins) < 1:
        raise ValueError(f"the output size {list(bins)} is not positive")
    return bins


def _align_shape(node: Node, x: Operand, regions: Operand, samples: Operand) -> Shape:
    expect_rank(x.shape, 4, "the input")
    expect_rank(samples.shape, 1, "batch_indices")
    expect_shape(regions, (samples.shape[0], 4), "rois")
    return regions.shape[0], x.shape[1], *_bins(node)


def _bin_taps(node: Node, start: float, end: float, bins: int, size: int) -> tuple[Array, Array]:
    """Along one axis, indices and weights as [bin, sample, neighbour]."""
    default = ("half_pixel", "output_half_pixel")[:: 1 if node.opset >= 16 else -1]
    if choice(node, "coordinate_transformation_mode", *default) == "half_pixel":
        start, length = start - 0.5, end - start
    else:
        length = max(end - start, 1)
    count = max(node.attrs.get("sampling_ratio", 0), 0) or max(math.ceil(length / bins), 0)
    position = start + (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count) * length / bins
    inside = (position >= -1) & (position <= size)
    position = np.clip(np.nan_to_num(position), 0, size - 1)
    low = np.floor(position)
    indices = np.stack([low, np.minimum(low + 1, size - 1)], -1).astype(np.intp)
    return indices, np.stack([1 - (position - low), position - low], -1) * inside[..., None]


def _align(node: Node, x: Array, regions: Array, samples: Array) -> Array:
    height, width = _bins(node)
    averages = choice(node, "mode", "avg", "max") == "avg"
    result = np.zeros((len(regions), x.shape[1], height, width), x.dtype)
    corners = regions * node.attrs.get("spatial_scale", 1.0)
    for i, sample in enumerate(checked_indices(samples, len(x))):
        left, top, right, bottom = corners[i]
        rows, row_weights = _bin_taps(node, top, bottom, height, x.shape[2])
        columns, column_weights = _bin_taps(node, left, right, width, x.shape[3])
        if rows.size and columns.size:
            values = x[sample][:, rows[..., None, None, None], columns]
            terms = values * np.multiply.outer(row_weights, column_weights)
            count = rows.shape[1] * columns.shape[1]
            result[i] = terms.sum((2, 3, 5, 6)) / count if averages else terms.max((2, 3, 5, 6))
    return result


def _region_pool_shape(node: Node, x: Operand, regions: Operand) -> Shape:
    expect_rank(x.shape, 4, "the input")
    expect_shape(regions, (Symbol.unknown(), 5), "rois")
    height, width = sizes_of(required(node, "pooled_shape"))
    return regions.shape[0], x.shape[1], height, width


def _bin_slices(start: int, end: int, bins: int) -> list[slice]:
    step = np.float32(max(end - start + 1, 1)) / bins
    return [
        slice(max(start + math.floor(i * step), 0), max(start + math.ceil((i + 1) * step), 0))
        for i in range(bins)
    ]


def _region_pool(node: Node, x: Array, regions: Array) -> Array:
    height, width = node.attrs["pooled_shape"]
    result = np.zeros((len(regions), x.shape[1], height, width), x.dtype)
    scaled = regions[:, 1:] * node.attrs.get("spatial_scale", 1.0)
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
    for i, sample in enumerate(checked_indices(regions[:, 0].astype(int), len(x))):
        left, top, right, bottom = corners[i].tolist()
        for row, rows in enumerate(_bin_slices(top, bottom, height)):
            for column, columns in enumerate(_bin_slices(left, right, width)):
                if (patch := x[sample, :, rows, columns]).size:
                    result[i, :, row, column] = patch.max((1, 2))
    return result


OPERATORS = (
    Operator(
        "NonMaxSuppression",
        _suppression_shape,
        _suppress,
        typed(FLOAT_TYPES, indices=(2,), result=INT64),
        data_dependent=True,
    ),
    Operator("RoiAlign", _align_shape, _align, typed(FLOAT_TYPES, indices=(2,))),
    Operator("MaxRoiPool", _region_pool_shape, _region_pool, FLOATS),
)
