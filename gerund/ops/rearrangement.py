"""Operators that move or mask elements in blocks, triangles and sequences."""

import math
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape, Symbol, format_shape
from gerund.ops.convolution import overlap_add
from gerund.ops.core.cuts import along_other_axes, by_batch
from gerund.ops.core.operator import Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    NUMBER_TYPES,
    agreed,
    axis_of,
    below,
    choice,
    exact_quotient,
    expect_dtype,
    expect_rank,
    expect_shape,
    expect_single,
    operands,
    replaced,
    required,
    single,
    sizes_of,
    static,
    typed,
    vector,
    zero_of,
)
from gerund.ops.core.windows import conv_window


def _block_size(node: Node, x: Operand) -> int:
    expect_rank(x.shape, 4, "the input")
    choice(node, "mode", "DCR", "CRD")
    size: int = required(node, "blocksize")
    if size < 1:
        raise ValueError(f"blocksize is {size}, not positive")
    return size


def _to_space_shape(node: Node, x: Operand) -> Shape:
    block = _block_size(node, x)
    batch, channels, height, width = x.shape
    channels = exact_quotient(channels, block * block, "the channel count")
    return batch, channels, height * block, width * block


def _to_depth_shape(node: Node, x: Operand) -> Shape:
    block = _block_size(node, x)
    sides = (exact_quotient(side, block, "a side") for side in x.shape[2:])
    return x.shape[0], x.shape[1] * block * block, *sides


def block_transpose(node: Node, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """DepthToSpace or SpaceToDepth as a transpose: the input's shape as six axes, and the order."""
    (batch, channels, height, width), block = shape, node.attrs["blocksize"]
    depth_first = node.attrs.get("mode", "DCR") == "DCR"
    if node.op_type == "SpaceToDepth":
        split = batch, channels, height // block, block, width // block, block
        return split, (0, 3, 5, 1, 2, 4) if depth_first else (0, 1, 3, 5, 2, 4)
    channels //= block * block
    if depth_first:
        return (batch, block, block, channels, height, width), (0, 3, 4, 1, 5, 2)
    return (batch, channels, block, block, height, width), (0, 1, 4, 2, 5, 3)


def _move_blocks(node: Node, x: Array) -> Array:
    rule = _to_depth_shape if node.op_type == "SpaceToDepth" else _to_space_shape
    shape, (split, order) = static(rule(node, Operand(x.shape))), block_transpose(node, x.shape)
    return x.reshape(split).transpose(order).reshape(shape)


def _image_shape(node: Node, columns: Operand, image: Operand, block: Operand) -> Shape:
    expect_rank(columns.shape, 3, "the input")
    taps: Any = math.prod(vector(block, "block_shape"))
    channels = exact_quotient(columns.shape[1], taps, "the column length")
    return columns.shape[0], channels, *sizes_of(vector(image, "image_shape"))


def _to_image(node: Node, columns: Array, image: Array, block: Array) -> Array:
    shape = static(_image_shape(node, *operands(columns, image, block)))
    window = conv_window(node, shape, (1, 1, *block.tolist()))
    agreed(columns.shape[2], math.prod(window.output), "the numbers of columns and of windows")
    blocks = columns.reshape(*shape[:2], math.prod(window.kernel), *window.output)
    return overlap_add(blocks, window._replace(output=shape[2:]))


def _triangle_shape(node: Node, x: Operand, k: Operand | None = None) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    expect_single(k, "k")
    return x.shape


def _triangle(node: Node, x: Array, k: Array | None = None) -> Array:
    diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.item()
    kept = diagonal >= offset if node.attrs.get("upper", 1) else diagonal <= offset
    return np.where(kept, x, zero_of(x.dtype))


def _one_hot_shape(node: Node, indices: Operand, depth: Operand, values: Operand) -> Shape:
    expect_shape(values, (2,), "values")
    axis, count = axis_of(node, len(indices.shape) + 1, -1), single(depth, "depth")
    count = count if isinstance(count, Symbol) else int(count)
    return sizes_of((*indices.shape[:axis], count, *indices.shape[axis:]))


def _one_hot_dtype(node: Node) -> DType:
    expect_dtype(node, NUMBER_TYPES, 0, 1)
    return dtype_of(node, 2)


def _one_hot(node: Node, indices: Array, depth: Array, values: Array) -> Array:
    count, chosen = int(depth.item()), indices.astype(np.int64)
    if node.opset >= 11:
        chosen = np.where(chosen < 0, chosen + count, chosen)
    hot: Array = np.where(chosen[..., None] == np.arange(count), values[1, ...], values[0, ...])
    return np.moveaxis(hot, -1, axis_of(node, hot.ndim, -1))


def _sequence_axes(node: Node) -> tuple[int, int]:
    axes = node.attrs.get("batch_axis", 1), node.attrs.get("time_axis", 0)
    if sorted(axes) != [0, 1]:
        raise ValueError(f"batch_axis and time_axis are {axes}, not 0 and 1")
    return axes


def _reversed_shape(node: Node, x: Operand, lengths: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    expect_shape(lengths, (x.shape[_sequence_axes(node)[0]],), "sequence_lens")
    return x.shape


def reverse_sequences(x: Array, lengths: Array) -> Array:
    """Reverse the first `lengths[b]` steps of each sample of [time, batch, ...]."""
    if ((lengths < 0) | (lengths > len(x))).any():
        raise ValueError(f"the sequence lengths {lengths.tolist()} are not within [0, {len(x)}]")
    time = np.arange(len(x))[:, None]
    return np.asarray(x[np.where(time < lengths, lengths - 1 - time, time), np.arange(x.shape[1])])


def _reversed(node: Node, x: Array, lengths: Array) -> Array:
    _, time = _sequence_axes(node)
    return reverse_sequences(x.swapaxes(0, time), lengths).swapaxes(0, time)


def _cache_shape(node: Node, cache: Operand, update: Operand, at: Operand | None = None) -> Shape:
    axis = axis_of(node, len(cache.shape), -2)
    expect_shape(update, replaced(cache.shape, axis, Symbol.unknown()), "the update")
    expect_shape(at, cache.shape[:1], "write_indices")
    if axis == 0 or below(cache.shape[axis] - update.shape[axis], 0):
        raise ValueError(
            f"the update {format_shape(update.shape)} does not fit along axis {axis} "
            f"of the cache {format_shape(cache.shape)}"
        )
    return cache.shape


def _write_cache(node: Node, cache: Array, update: Array, at: Array | None = None) -> Array:
    axis = axis_of(node, cache.ndim, -2)
    size, starts = cache.shape[axis], np.zeros(len(cache), int) if at is None else at
    positions = starts[:, None] + np.arange(update.shape[axis])
    if choice(node, "mode", "linear", "circular") == "circular":
        positions %= size
    elif ((positions < 0) | (positions >= size)).any():
        raise IndexError(f"writing at {starts.tolist()} leaves the range [0, {size - 1}]")
    result = cache.copy()
    result.swapaxes(1, axis)[np.arange(len(cache))[:, None], positions] = update.swapaxes(1, axis)
    return result


OPERATORS = (
    Operator("DepthToSpace", _to_space_shape, _move_blocks, cut=by_batch),
    Operator("SpaceToDepth", _to_depth_shape, _move_blocks, cut=by_batch),
    Operator("Col2Im", _image_shape, _to_image, typed(indices=(1, 2)), (1, 2)),
    Operator(
        "Trilu",
        _triangle_shape,
        _triangle,
        typed(indices=(1,)),
        cut=along_other_axes(lambda node, x, *_: range(len(x.shape))[-2:]),
    ),
    Operator("OneHot", _one_hot_shape, _one_hot, _one_hot_dtype, (1,)),
    Operator("ReverseSequence", _reversed_shape, _reversed, typed(indices=(1,))),
    Operator("TensorScatter", _cache_shape, _write_cache, typed(indices=(2,))),
)
