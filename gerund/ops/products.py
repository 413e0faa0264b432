"""Matrix products."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, Node, Shape, format_shape
from gerund.ops.core.cuts import UNDECIDED, aligned_axis, result_shape
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    FLOATS,
    NUMBERS,
    agreed,
    broadcast,
    differ,
    expect_broadcast_to,
    expect_rank,
)


class GemmParameters(NamedTuple):
    alpha: float
    beta: float
    transpose_a: bool
    transpose_b: bool


def gemm_parameters(node: Node) -> GemmParameters:
    get = node.attrs.get
    return GemmParameters(
        get("alpha", 1.0), get("beta", 1.0), bool(get("transA", 0)), bool(get("transB", 0))
    )


def product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        shapes = f"{format_shape(a)} by {format_shape(b)}"
        raise ValueError(f"cannot multiply {shapes}: a scalar has no matrix product")
    if differ(a[-1], b[-2 if len(b) > 1 else 0]):
        raise ValueError(
            f"cannot multiply {format_shape(a)} by {format_shape(b)}: the inner sizes differ"
        )
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def product_cuts(node: Node, a: Operand, b: Operand) -> Iterator[Cut]:
    """By a batch axis, by rows, by columns, or along the inner axis into partial sums."""
    shape, left, right = result_shape(node), len(a.shape), len(b.shape)
    batch = shape[: len(shape) - (left > 1) - (right > 1)]
    for axis in range(len(batch)):
        axes = tuple(aligned_axis(operand.shape[:-2], batch, axis) for operand in (a, b))
        if UNDECIDED not in axes:
            yield Cut(axes, axis)
    if left > 1:
        yield Cut((left - 2, None), len(batch))
    if right > 1:
        yield Cut((None, right - 1), len(shape) - 1)
    yield Cut((left - 1, max(right - 2, 0)), None)


def _gemm_cuts(node: Node, a: Operand, b: Operand, c: Operand | None = None) -> Iterator[Cut]:
    if len(a.shape) != 2:
        return
    _, _, transpose_a, transpose_b = gemm_parameters(node)
    rows, columns = int(transpose_a), int(not transpose_b)
    for axis, factors in enumerate([(rows, None), (None, columns)]):
        bias = c and aligned_axis(c.shape, result_shape(node), axis)
        if bias != UNDECIDED:
            yield Cut((*factors, bias), axis)
    yield Cut((1 - rows, 1 - columns), None, addend=2 if c else None)


def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # One large product runs much faster than numpy's loop over small ones.
        return np.asarray(a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


def _gemm_shape(node: Node, a: Operand, b: Operand, c: Operand | None = None) -> Shape:
    if node.opset < 29:
        expect_rank(a.shape, 2, "A")
    expect_rank(b.shape, 2, "B")
    _, _, transpose_a, transpose_b = gemm_parameters(node)
    left = a.shape[:-2] + a.shape[-2:][::-1] if transpose_a else a.shape
    shape = product_shape(left, b.shape[::-1] if transpose_b else b.shape)
    expect_broadcast_to(c, shape, "C")
    return shape


def _gemm(node: Node, a: Array, b: Array, c: Array | None = None) -> Any:
    alpha, beta, transpose_a, transpose_b = gemm_parameters(node)
    product = matmul(a.mT if transpose_a and a.ndim > 1 else a, b.T if transpose_b else b)
    if alpha != 1:
        product = alpha * product
    if c is None or beta == 0:
        return product
    return product + (c if beta == 1 else beta * c)


def _determinant_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    agreed(x.shape[-2], x.shape[-1], "the rows and columns")
    return x.shape[:-2]


OPERATORS = (
    Operator(
        "MatMul",
        lambda node, a, b: product_shape(a.shape, b.shape),
        lambda node, a, b: matmul(a, b),
        NUMBERS,
        cut=product_cuts,
    ),
    Operator("Gemm", _gemm_shape, _gemm, NUMBERS, cut=_gemm_cuts),
    Operator("Det", _determinant_shape, lambda node, x: np.linalg.det(x), FLOATS),
)
