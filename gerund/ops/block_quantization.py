"""Weights of a few bits each, with a scale for every block. They stay packed in memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Node, Shape, format_shape, is_static
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES, INT32
from gerund.ops.casts import convert
from gerund.ops.core.operator import Cut, Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    INDEX_TYPES,
    common_dtype,
    expect_broadcast_to,
    expect_dtype,
    expect_rank,
    expect_shape,
    normal_axis,
    replaced,
    required,
)
from gerund.ops.indexing import checked_indices
from gerund.ops.products import matmul, product_shape

_DOMAIN = "com.microsoft"
_UINT8 = np.dtype(np.uint8)
_NIBBLES = frozenset(map(np.dtype, ("int4", "uint4")))
_SMALL_FLOATS = frozenset(
    np.dtype(f"float{name}")
    for name in ("4_e2m1fn", "8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz")
)
# The numpy product widens this many weights at a time, so that they stay in the cache.
_STRIP_WEIGHTS = 2**17
# Rows are rounded in blocks of at most this, over which float32 holds any sum of products exactly.
LARGEST_ROUNDED_BLOCK = 256
# A block with no magnitude from here up is rounded to zeros, since its scale has no inverse.
LEAST_ROUNDED = 2.0**-120


def _bits(node: Node) -> int:
    bits: int = node.attrs.get("bits", 4)
    if bits not in (2, 4, 8):
        raise GerundError(Code.UNSUPPORTED, f"{node}: a width of {bits} bits is not supported")
    return bits


def is_block_size(size: int) -> bool:
    return size >= 16 and size.bit_count() == 1


def _checked_block(node: Node, size: int) -> int:
    if not is_block_size(size):
        message = f"{node}: block_size is {size}, not a power of two from 16 up"
        raise GerundError(Code.INVALID_MODEL, message)
    return size


def unpack(packed: Array, bits: int) -> Array:
    """The numbers along the last axis, from bytes that hold the first in their lowest bits."""
    count = 8 // bits
    numbers = np.empty((*packed.shape[:-1], packed.shape[-1] * count), _UINT8)
    for index in range(count):
        numbers[..., index::count] = (packed >> index * bits) & (2**bits - 1)
    return numbers


def pack(numbers: Array, bits: int) -> Array:
    """The inverse of `unpack`, from the lowest bits of each byte."""
    count = 8 // bits
    fields = (numbers[..., index::count] & 2**bits - 1 for index in range(count))
    return np.ascontiguousarray(sum(field << i * bits for i, field in enumerate(fields)))


class PackedMatrix(NamedTuple):
    """MatMulNBits' weights: for each of `width` results, `depth` numbers in whole blocks."""

    depth: int
    width: int
    bits: int
    block_size: int

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block_size)

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.bits // 8

    @property
    def zero_bytes(self) -> int:
        """The length of one result's packed zero points."""
        return -(-self.blocks * self.bits // 8)


def packed_matrix(node: Node) -> PackedMatrix:
    depth, width = required(node, "K"), required(node, "N")
    if min(depth, width) < 1:
        raise GerundError(Code.INVALID_MODEL, f"{node}: K is {depth} and N is {width}")
    return PackedMatrix(
        depth, width, _bits(node), _checked_block(node, required(node, "block_size"))
    )


def rounds_rows(node: Node) -> bool:
    """Whether a MatMulNBits rounds its left operand to int8, as `accuracy_level` 4 allows."""
    has_real_zeros = node.optional_input(3) and dtype_of(node, 3) != _UINT8
    return node.attrs.get("accuracy_level") == 4 and not (has_real_zeros or node.optional_input(4))


def block_zero_points(matrix: PackedMatrix, zeros: Array | None = None) -> Array:
    """As [result, block]."""
    shape = matrix.width, matrix.blocks
    if zeros is None:
        return np.broadcast_to(np.float32(2 ** (matrix.bits - 1)), shape)
    if zeros.dtype == _UINT8:
        zeros = unpack(zeros.reshape(matrix.width, -1), matrix.bits)[:, : matrix.blocks]
    return zeros.reshape(shape)


def _product_dtype(node: Node) -> DType:
    packed_matrix(node)
    if node.attrs.get("weight_prepacked"):
        raise GerundError(Code.UNSUPPORTED, f"{node}: weight_prepacked is not supported")
    dtype = common_dtype(node, (0, 2, 5), FLOAT_TYPES)
    expect_dtype(node, frozenset({_UINT8}), 1)
    expect_dtype(node, frozenset({_UINT8, dtype}), 3)
    expect_dtype(node, frozenset({INT32}), 4)
    if node.optional_input(4) and node.optional_input(3) and dtype_of(node, 3) == _UINT8:
        # ONNX Runtime ignores those zero points, so no answer is both right and the same as its.
        message = f"{node}: g_idx with packed zero points is not supported"
        raise GerundError(Code.UNSUPPORTED, message)
    return dtype


def _expect_count(operand: Operand | None, counts: tuple[int, ...], what: str) -> None:
    """Quantisers differ in whether they flatten these, so only the count is fixed."""
    if operand and is_static(operand.shape) and math.prod(operand.shape) not in counts:
        raise ValueError(f"{what} is {format_shape(operand.shape)}, not {counts[0]} numbers")


def _product_shape(
    node: Node,
    a: Operand,
    weights: Operand,
    scales: Operand,
    zeros: Operand | None = None,
    groups: Operand | None = None,
    bias: Operand | None = None,
) -> Shape:
    matrix = packed_matrix(node)
    width, blocks = matrix.width, matrix.blocks
    # Empty weights stand for a matrix of zeros, such as an adapter that is switched off.
    if 0 not in weights.shape:
        _expect_count(weights, (width * blocks * matrix.block_bytes,), "B")
        _expect_count(scales, (width * blocks,), "scales")
        is_packed = zeros and dtype_of(node, 3) == _UINT8
        _expect_count(zeros, (width * (matrix.zero_bytes if is_packed else blocks),), "zero_points")
        _expect_count(groups, (matrix.depth, blocks * matrix.block_size), "g_idx")
    expect_shape(bias, (width,), "the bias")
    return product_shape(a.shape, (matrix.depth, width))


def _product(
    node: Node,
    a: Array,
    weights: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Array | None = None,
) -> Array:
    matrix = packed_matrix(node)
    result = np.zeros((*a.shape[:-1], matrix.width), a.dtype)
    if weights.size:
        if rounds_rows(node):
            a = _rounded(a, min(matrix.block_size, LARGEST_ROUNDED_BLOCK))
        for rows, strip in _strips(matrix, weights, scales, zeros, groups):
            result[..., rows] = matmul(a, strip.T)
    return result if bias is None else result + bias


def _rounded(a: Array, block: int) -> Array:
    """Each block of each row, at the nearest of 255 levels that span its largest magnitude."""
    depth = a.shape[-1]
    padded = np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -depth % block)])
    blocks = padded.reshape(-1, block)
    peaks = np.abs(blocks).max(axis=1, keepdims=True)
    inverses = np.divide(127, peaks, out=np.zeros_like(peaks), where=peaks >= LEAST_ROUNDED)
    levels: Array = np.rint(blocks * inverses) * (peaks / 127)
    return levels.reshape(padded.shape)[..., :depth]


def _strips(
    matrix: PackedMatrix, weights: Array, scales: Array, zeros: Array | None, groups: Array | None
) -> Iterator[tuple[slice, Array]]:
    """The weights as floats of [result, depth], a few results at a time."""
    depth, width, bits, _ = matrix
    weights, scales = weights.reshape(width, matrix.blocks, -1), scales.reshape(width, -1)
    zeros = block_zero_points(matrix, zeros)
    if groups is not None:
        groups = checked_indices(groups.ravel()[:depth], matrix.blocks)
    step = max(1, _STRIP_WEIGHTS // depth)
    for start in range(0, width, step):
        rows = slice(start, start + step)
        steps = unpack(weights[rows], bits).astype(scales.dtype)
        flat = steps.reshape(len(steps), -1)[:, :depth]
        if groups is None:
            steps -= zeros[rows, :, None]
            steps *= scales[rows, :, None]
            yield rows, flat
        else:
            yield rows, (flat - zeros[rows, groups]) * scales[rows, groups]


def _product_cuts(node: Node, a: Operand, *others: Operand | None) -> Iterator[Cut]:
    return (Cut((axis,), axis) for axis in range(len(a.shape) - 1))


class PackedTable(NamedTuple):
    """GatherBlockQuantized's data. Only uint8 data has several numbers in an element."""

    gather_axis: int
    quantize_axis: int
    # 0 makes the whole axis one block.
    block_size: int
    per_element: int


def packed_table(node: Node, rank: int) -> PackedTable:
    get = node.attrs.get
    axes = normal_axis(get("gather_axis", 0), rank), normal_axis(get("quantize_axis", 1), rank)
    if dtype_of(node) != _UINT8:
        return PackedTable(*axes, get("block_size", 128), 1)
    if axes != (0, rank - 1) or rank < 2:
        raise ValueError(f"uint8 data has rows of blocks, but the axes are {axes} of rank {rank}")
    return PackedTable(*axes, get("block_size", 128), 8 // _bits(node))


def _gather_dtype(node: Node) -> DType:
    is_float = common_dtype(node, (0, 3), _NIBBLES | _SMALL_FLOATS | {_UINT8}) in _SMALL_FLOATS
    if (block := node.attrs.get("block_size", 128)) or not is_float:
        _checked_block(node, block)
    expect_dtype(node, INDEX_TYPES, 1)
    return common_dtype(node, (2,), FLOAT_TYPES)


def _gather_shape(
    node: Node, data: Operand, indices: Operand, scales: Operand, zeros: Operand | None = None
) -> Shape:
    gathered, axis, block, per_element = packed_table(node, len(data.shape))
    length = data.shape[axis] * per_element
    blocks = (length + block - 1) // block if block else 1
    wanted = replaced(data.shape, axis, blocks)
    if dtype_of(node) in _SMALL_FLOATS:
        expect_rank(scales.shape, len(wanted), "scales")
        expect_broadcast_to(scales, wanted, "scales")
    else:
        expect_shape(scales, wanted, "scales")
    packed_zeros = replaced(wanted, axis, (blocks + per_element - 1) // per_element)
    expect_shape(zeros, packed_zeros, "zero_points")
    return replaced(replaced(data.shape, axis, length), gathered, *indices.shape)


def _gather(
    node: Node, data: Array, indices: Array, scales: Array, zeros: Array | None = None
) -> Array:
    gathered, axis, block, per_element = packed_table(node, data.ndim)
    bits, size, wanted = 8 // per_element, data.shape[gathered], indices.ravel().astype(np.int64)
    inside = (wanted >= -size) & (wanted < size)
    rows = np.where(inside, wanted + size * (wanted < 0), 0)

    def widened(picked: Array) -> Array:
        return convert(unpack(picked, bits) if data.dtype == _UINT8 else picked, FLOAT32)

    steps = widened(data.take(rows, gathered))
    positions = rows if axis == gathered else np.arange(steps.shape[axis])
    blocks = positions // block if block else positions * 0

    def of_rows(parameter: Array) -> Array:
        # Clipping the positions broadcasts an axis of one.
        return parameter if axis == gathered else parameter.take(rows, gathered, mode="clip")

    if zeros is not None:
        steps -= widened(of_rows(zeros)).take(blocks, axis)
    elif data.dtype == _UINT8:
        steps -= 2 ** (bits - 1)
    reals = steps * of_rows(scales).take(blocks, axis, mode="clip")
    # Unlike Gather, this operator defines an index out of range: it gives zeros.
    reals[(slice(None),) * gathered + (~inside,)] = 0
    return np.reshape(reals, steps.shape[:gathered] + indices.shape + steps.shape[gathered + 1 :])


def _gather_cuts(
    node: Node, data: Operand, indices: Operand, *others: Operand | None
) -> Iterator[Cut]:
    first = packed_table(node, len(data.shape)).gather_axis
    return (Cut((None, axis), first + axis) for axis in range(len(indices.shape)))


OPERATORS = (
    Operator(
        "MatMulNBits",
        _product_shape,
        _product,
        _product_dtype,
        cut=_product_cuts,
        domain=_DOMAIN,
    ),
    Operator(
        "GatherBlockQuantized",
        _gather_shape,
        _gather,
        _gather_dtype,
        cut=_gather_cuts,
        domain=_DOMAIN,
    ),
)
