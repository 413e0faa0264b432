"""Softmax and the normalisations."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gerund.graph import Array, DType, Node, Shape
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES, from_onnx
from gerund.ops.core.cuts import along_other_axes, broadcast_cuts, by_batch
from gerund.ops.core.operator import Cut, Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    FLOATS,
    axis_of,
    common_dtype,
    exact_quotient,
    expect_broadcast_to,
    expect_dtype,
    expect_rank,
    expect_shape,
    normal_axes,
    required,
    same_shape,
)
from gerund.ops.core.special import log_softmax, softmax
from gerund.ops.reductions import mean


def softmax_axes(node: Node, rank: int) -> tuple[int, ...]:
    """The axes normalised together: before opset 13, `axis` and all that follow it."""
    if node.opset >= 13:
        return (axis_of(node, rank, -1),)
    return tuple(range(axis_of(node, rank, 1), rank))


def norm_axes(node: Node, rank: int) -> tuple[int, ...]:
    """The axes of LayerNormalization and RMSNormalization."""
    return tuple(range(axis_of(node, rank, -1), rank))


def epsilon(node: Node) -> float:
    return float(node.attrs.get("epsilon", 1e-5))


def is_training(node: Node) -> bool:
    """Whether a BatchNormalization takes its statistics from the batch."""
    return bool(node.attrs.get("training_mode", 0) if node.opset >= 14 else any(node.outputs[1:]))


def _softmax_shape(node: Node, x: Operand) -> Shape:
    softmax_axes(node, len(x.shape))
    return x.shape


def _along_softmax_axes(name: str, function: Callable[[Array, tuple[int, ...]], Array]) -> Operator:
    return Operator(
        name,
        _softmax_shape,
        lambda node, x: function(x, softmax_axes(node, x.ndim)),
        FLOATS,
        cut=along_other_axes(lambda node, x: softmax_axes(node, len(x.shape))),
    )


def _hardmax(x: Array, axes: tuple[int, ...]) -> Array:
    if not x.size:
        return x
    rows = x.reshape(*x.shape[: axes[0]], -1, *x.shape[axes[-1] + 1 :])
    result = np.zeros(rows.shape, x.dtype)
    np.put_along_axis(result, rows.argmax(axes[0], keepdims=True), 1, axes[0])
    return result.reshape(x.shape)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    centre = mean(x, axes)
    return centre, mean(np.square(x - centre), axes)


def _standardise(node: Node, x: Array, axes: tuple[int, ...]) -> Array:
    centre, variance = _moments(x, axes)
    return np.asarray((x - centre) / np.sqrt(variance + epsilon(node)))


def _layer_norm_shape(
    node: Node, x: Operand, scale: Operand, bias: Operand | None = None
) -> list[Shape]:
    axes = norm_axes(node, len(x.shape))
    expect_broadcast_to(scale, x.shape, "the scale")
    expect_broadcast_to(bias, x.shape, "the bias")
    statistics = x.shape[: axes[0]] + (1,) * len(axes)
    return [x.shape, statistics, statistics][: len(node.outputs)]


def _layer_norm_dtype(node: Node) -> list[DType]:
    stash = from_onnx(node.attrs["stash_type"]) if "stash_type" in node.attrs else FLOAT32
    return [common_dtype(node, allowed=FLOAT_TYPES), stash, stash]


def _layer_norm(node: Node, x: Array, scale: Array, bias: Array | None = None) -> list[Array]:
    centre, variance = _moments(x, norm_axes(node, x.ndim))
    inverse = 1 / np.sqrt(variance + epsilon(node))
    result = (x - centre) * inverse * scale
    return [result if bias is None else result + bias, centre, inverse]


def _rms_norm_dtype(node: Node) -> DType:
    expect_dtype(node, FLOAT_TYPES, 0, 1)
    return dtype_of(node, 1)


def _rms_norm(node: Node, x: Array, scale: Array) -> Any:
    return x / np.sqrt(mean(x * x, norm_axes(node, x.ndim)) + epsilon(node)) * scale


def per_channel(vector: Array, rank: int) -> Array:
    """A vector shaped to broadcast along axis 1 of a tensor of that rank."""
    return vector.reshape(vector.shape + (1,) * (rank - 2))


def _batch_norm_shape(node: Node, x: Operand, *vectors: Operand) -> list[Shape]:
    expect_rank(x.shape, 1, "the input", or_more=True)
    channels = x.shape[1:2] or (1,)
    for vector, what in zip(vectors, ("scale", "bias", "mean", "variance"), strict=True):
        expect_shape(vector, channels, f"the {what}")
    return [x.shape] + [channels] * (len(node.outputs) - 1)


def _batch_norm_dtype(node: Node) -> list[DType]:
    common_dtype(node, (1, 2), FLOAT_TYPES)
    return [common_dtype(node, (0,), FLOAT_TYPES)] + [common_dtype(node, (3, 4), FLOAT_TYPES)] * 4


def _batch_norm(
    node: Node, x: Array, scale: Array, bias: Array, centre: Array, variance: Array
) -> list[Array]:
    statistics = [centre, variance]
    if is_training(node):
        batch = [m.ravel() for m in _moments(x, (0, *range(2, x.ndim)))]
        momentum = node.attrs.get("momentum", 0.9)
        pairs = zip(statistics, batch, strict=True)
        statistics = [old * momentum + new * (1 - momentum) for old, new in pairs] + batch
        centre, variance = batch
    gain = per_channel(scale / np.sqrt(variance + epsilon(node)), x.ndim)
    return [(x - per_channel(centre, x.ndim)) * gain + per_channel(bias, x.ndim), *statistics]


def _instance_norm_shape(node: Node, x: Operand, scale: Operand, bias: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    expect_shape(scale, x.shape[1:2], "the scale")
    expect_shape(bias, x.shape[1:2], "the bias")
    return x.shape


def _instance_norm(node: Node, x: Array, scale: Array, bias: Array) -> Any:
    normal = _standardise(node, x, tuple(range(2, x.ndim)))
    return normal * per_channel(scale, x.ndim) + per_channel(bias, x.ndim)


def _group_norm_shape(node: Node, x: Operand, scale: Operand, bias: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    groups = required(node, "num_groups")
    exact_quotient(x.shape[1], groups, "the channel count")
    # Opset 18 has a scale per group, later ones a scale per channel.
    vector = x.shape[1:2] if node.opset >= 21 else (groups,)
    expect_shape(scale, vector, "the scale")
    expect_shape(bias, vector, "the bias")
    return x.shape


def _group_norm(node: Node, x: Array, scale: Array, bias: Array) -> Any:
    groups = node.attrs["num_groups"]
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    normal = _standardise(node, grouped, tuple(range(2, grouped.ndim)))
    gain, shift = (v.reshape(groups, -1, *(1,) * (x.ndim - 2)) for v in (scale, bias))
    return (normal * gain + shift).reshape(x.shape)


def _mean_variance_norm(node: Node, x: Array) -> Any:
    centre, variance = _moments(x, normal_axes(node.attrs.get("axes", (0, 2, 3)), x.ndim))
    return (x - centre) / (np.sqrt(variance) + node.attrs.get("epsilon", 1e-9))


def _lp_norm(node: Node, x: Array) -> Array:
    norm = np.linalg.norm(x, node.attrs.get("p", 2), axis_of(node, x.ndim, -1), keepdims=True)
    return np.where(norm == 0, 0, x / norm)


def _lrn_shape(node: Node, x: Operand) -> Shape:
    expect_rank(x.shape, 2, "the input", or_more=True)
    if required(node, "size") < 1:
        raise ValueError(f"size is {node.attrs['size']}, not positive")
    return x.shape


def _lrn(node: Node, x: Array) -> Any:
    size, get = node.attrs["size"], node.attrs.get
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2))
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (get("bias", 1.0) + get("alpha", 1e-4) / size * total) ** get("beta", 0.75)


def _layer_norm_cuts(node: Node, x: Operand, *others: Operand | None) -> Iterator[Cut]:
    mixed = norm_axes(node, len(x.shape))
    return (cut for cut in broadcast_cuts(node, x, *others) if cut.output not in mixed)


def _batch_norm_cuts(node: Node, x: Operand, *others: Operand) -> Iterator[Cut]:
    if not is_training(node) and all(len(other.shape) == 1 for other in others):
        for axis in range(len(x.shape)):
            yield Cut((1, 0, 0, 0, 0) if axis == 1 else (axis,), axis)


OPERATORS = (
    _along_softmax_axes("Softmax", softmax),
    _along_softmax_axes("LogSoftmax", log_softmax),
    _along_softmax_axes("Hardmax", _hardmax),
    Operator(
        "LayerNormalization",
        _layer_norm_shape,
        _layer_norm,
        _layer_norm_dtype,
        cut=_layer_norm_cuts,
    ),
    Operator(
        "RMSNormalization", _layer_norm_shape, _rms_norm, _rms_norm_dtype, cut=_layer_norm_cuts
    ),
    Operator(
        "BatchNormalization",
        _batch_norm_shape,
        _batch_norm,
        _batch_norm_dtype,
        cut=_batch_norm_cuts,
    ),
    Operator("InstanceNormalization", _instance_norm_shape, _instance_norm, FLOATS, cut=by_batch),
    Operator("GroupNormalization", _group_norm_shape, _group_norm, FLOATS, cut=by_batch),
    Operator("MeanVarianceNormalization", same_shape, _mean_variance_norm, FLOATS),
    Operator(
        "LpNormalization",
        same_shape,
        _lp_norm,
        FLOATS,
        cut=along_other_axes(lambda node, x: [axis_of(node, len(x.shape), -1)]),
    ),
    Operator("LRN", _lrn_shape, _lrn, FLOATS, cut=along_other_axes(lambda node, x: [1])),
)
