"""Operators that select, fill in and rescale the features of rows."""

import math
from collections.abc import Iterator

import numpy as np

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64
from gerund.ops.classical.attributes import DOMAIN, FEATURE_TYPES, listed
from gerund.ops.classical.predictors import by_rows
from gerund.ops.core.cuts import broadcast_cuts, leading_cuts
from gerund.ops.core.decoding import once_per_node
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    agreed,
    choice,
    common_dtype,
    differ,
    expect_rank,
    operands,
    same_shape,
    typed,
)
from gerund.ops.indexing import checked_indices


def _as_rows(x: Array) -> Array:
    """At any rank, ONNX Runtime takes runs as long as the second axis for rows."""
    return x.reshape(-1, x.shape[:2][-1] or 1)


@once_per_node
def scaling_of(node: Node) -> tuple[Array, Array]:
    """The offsets and the scales."""
    offsets, scales = listed(node, "offset"), listed(node, "scale")
    if min(len(offsets), len(scales)) > 1 and len(offsets) != len(scales):
        raise ValueError(f"it has {len(offsets)} offsets and {len(scales)} scales")
    return (
        offsets if len(offsets) else np.zeros(1, FLOAT32),
        scales if len(scales) else np.ones(1, FLOAT32),
    )


def _scaled_dtype(node: Node) -> DType:
    common_dtype(node, allowed=FEATURE_TYPES)
    return scaling_of(node)[1].dtype


def _scaled_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 1, "the input", or_more=True)
    features, count = x.shape[:2][-1], max(map(len, scaling_of(node)))
    if count > 1 and differ(features, count):
        raise ValueError(f"a row has {features} features, but needs {count}")
    return x.shape


def _scale(node: Node, x: Array) -> Array:
    _scaled_shape(node, *operands(x))
    offsets, scales = scaling_of(node)
    rows = _as_rows(x if x.dtype == FLOAT64 else x.astype(FLOAT32))
    return np.reshape((rows - offsets) * scales, x.shape)


@once_per_node
def imputation_of(node: Node) -> tuple[Array, Array]:
    """The number that is replaced, and what replaces it: one number, or one for each feature."""
    dtype = common_dtype(node, allowed=FEATURE_TYPES)
    kind = "float" if dtype.kind == "f" else "int64"
    imputed = listed(node, f"imputed_value_{kind}s", dtype)
    if not len(imputed):
        raise ValueError(f"an input of {dtype} needs imputed_value_{kind}s")
    return np.array(node.attrs.get(f"replaced_value_{kind}", 0), dtype), imputed


def _impute(node: Node, x: Array) -> Array:
    replaced, imputed = imputation_of(node)
    expect_rank(x.shape, 1, "the input", or_more=True)
    # With any other count, the first number serves for all features.
    fillers = imputed if len(imputed) == x.shape[:2][-1] else imputed[:1]
    rows = _as_rows(x)
    missing = np.isnan(rows) if np.isnan(replaced) else rows == replaced
    return np.where(missing, fillers, rows).reshape(x.shape)


def norm_of(node: Node) -> str:
    return choice(node, "norm", "MAX", "L1", "L2")


def _normalized_dtype(node: Node) -> DType:
    norm_of(node)
    common_dtype(node, allowed=FEATURE_TYPES)
    return FLOAT32


def _normalize(node: Node, x: Array) -> Array:
    rows = x.astype(FLOAT32)
    if norm_of(node) == "MAX":
        size = np.fmax.reduce(rows, -1, keepdims=True, initial=-np.inf)
    else:
        size = np.linalg.norm(rows, 1 if norm_of(node) == "L1" else 2, -1, keepdims=True)
    return np.where(size == 0, rows, rows / size)


def _extracted_shape(node: Node, x: Operand, indices: Operand) -> Shape:
    expect_rank(x.shape, 1, "the input", or_more=True)
    return (*(x.shape[:-1] or (1,)), math.prod(indices.shape))


def _extract(node: Node, x: Array, indices: Array) -> Array:
    shape = _extracted_shape(node, *operands(x, indices))
    columns = checked_indices(indices.ravel(), x.shape[-1])
    return x.take(columns, -1).reshape(tuple(map(int, shape)))


def _extracted_cuts(node: Node, x: Operand, indices: Operand) -> Iterator[Cut]:
    yield from by_rows(node, x)
    # Converters look each row's label up in a vector this way.
    if len(x.shape) == 1 and indices.shape and all(size == 1 for size in indices.shape[1:]):
        yield Cut((None, 0), 1)


def _widths(node: Node) -> list[int]:
    widths: list[int] = listed(node, "inputdimensions", INT64, len(node.inputs)).tolist()
    if min(widths) < 0:
        raise ValueError(f"inputdimensions holds {min(widths)}")
    return widths


def _joined_dtype(node: Node) -> DType:
    _widths(node)
    common_dtype(node, allowed=FEATURE_TYPES)
    return FLOAT32


def _joined_shape(node: Node, *parts: Operand) -> Shape:
    rows, *others = (part.shape[0] if len(part.shape) > 1 else 1 for part in parts)
    for count in others:
        rows = agreed(rows, count, "the numbers of rows")
    return rows, sum(_widths(node))


def _join(node: Node, *parts: Array) -> Array:
    """Each part is cut or filled with zeros to its stated width."""
    count = int(_joined_shape(node, *operands(*parts))[0])
    columns = []
    for part, width in zip(parts, _widths(node), strict=True):
        rows = part.reshape(count, math.prod(np.atleast_2d(part).shape[1:]))[:, :width]
        columns.append(np.pad(rows, ((0, 0), (0, width - rows.shape[1]))))
    return np.hstack(columns)


OPERATORS = (
    Operator(
        "ArrayFeatureExtractor",
        _extracted_shape,
        _extract,
        typed(indices=(1,)),
        moves_data=True,
        cut=_extracted_cuts,
        domain=DOMAIN,
    ),
    Operator(
        "Binarizer",
        same_shape,
        lambda node, x: x > np.float32(node.attrs.get("threshold", 0)),
        typed(FEATURE_TYPES),
        cut=broadcast_cuts,
        domain=DOMAIN,
    ),
    Operator(
        "FeatureVectorizer",
        _joined_shape,
        _join,
        _joined_dtype,
        cut=lambda node, *parts: (
            leading_cuts(node, *parts) if all(len(part.shape) > 1 for part in parts) else ()
        ),
        domain=DOMAIN,
    ),
    Operator(
        "Imputer",
        same_shape,
        _impute,
        lambda node: imputation_of(node)[1].dtype,
        cut=by_rows,
        domain=DOMAIN,
    ),
    Operator("Normalizer", same_shape, _normalize, _normalized_dtype, cut=by_rows, domain=DOMAIN),
    Operator("Scaler", _scaled_shape, _scale, _scaled_dtype, cut=by_rows, domain=DOMAIN),
)
