"""Matrix products."""

from typing import Any, NamedTuple

import numpy as np

from gerund.graph import Array, Node, Shape, format_shape
from gerund.ops.operator import Operand, Operator
from gerund.ops.rules import (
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
        raise ValueError("a scalar has no matrix product")
    if differ(a[-1], b[-2 if len(b) > 1 else 0]):
        raise ValueError(
            f"cannot multiply {format_shape(a)} by {format_shape(b)}: the inner sizes differ"
        )
    return broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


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
    ),
    Operator("Gemm", _gemm_shape, _gemm, NUMBERS),
    Operator("Det", _determinant_shape, lambda node, x: np.linalg.det(x), FLOATS),
)
