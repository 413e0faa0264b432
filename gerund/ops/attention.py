"""Attention and rotary position embeddings."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gerund.graph import Array, Dim, DType, Node, Shape, Symbol
from gerund.graph.dtypes import BOOL, FLOAT_TYPES
from gerund.ops.core.cuts import UNDECIDED, aligned_axis
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    INDEX_TYPES,
    agreed,
    below,
    common_dtype,
    exact_quotient,
    expect_broadcast_to,
    expect_dtype,
    expect_rank,
    expect_shape,
    required,
    static,
    typed,
)
from gerund.ops.core.special import softmax
from gerund.ops.indexing import checked_indices


def _head_shape(node: Node, shape: Shape, attribute: str) -> Shape:
    """[batch, head, position, feature], from that or from [batch, position, head × feature]."""
    if len(shape) != 3:
        expect_rank(shape, 4, "an input")
        return shape
    heads = required(node, attribute)
    return shape[0], heads, shape[1], exact_quotient(shape[2], heads, "the hidden size")


def _split_heads(node: Node, x: Array, attribute: str) -> Array:
    if x.ndim == 4:
        return x
    batch, heads, length, size = static(_head_shape(node, x.shape, attribute))
    return x.reshape(batch, length, heads, size).swapaxes(1, 2)


def _merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def _attention_shape(
    node: Node,
    query: Operand,
    key: Operand,
    value: Operand,
    mask: Operand | None = None,
    past_key: Operand | None = None,
    past_value: Operand | None = None,
    lengths: Operand | None = None,
) -> list[Shape]:
    batch, heads, queries, size = _head_shape(node, query.shape, "q_num_heads")
    keys, values = (_head_shape(node, x.shape, "kv_num_heads") for x in (key, value))
    _, shared, total, width = values
    exact_quotient(heads, shared, "the query head count")
    expect_shape(Operand(keys), (batch, shared, total, size), "K, split into heads,")
    agreed(batch, values[0], "the batch sizes of Q and V")
    if bool(past_key) != bool(past_value):
        raise ValueError("past_key and past_value must be given together")
    if past_key:
        expect_shape(past_key, (batch, shared, Symbol.unknown(), size), "past_key")
        expect_shape(past_value, (batch, shared, past_key.shape[2], width), "past_value")
        total += past_key.shape[2]
    if mask and mask.shape:
        expect_broadcast_to(Operand(mask.shape[:-1]), (batch, heads, queries), "the mask's rows")
        if below(total - mask.shape[-1], 0):
            raise ValueError(f"the mask has {mask.shape[-1]} columns for {total} keys")
    expect_shape(lengths, (batch,), "nonpad_kv_seqlen")
    merged = len(query.shape) == 3
    shapes: list[Shape] = [
        (batch, queries, heads * width) if merged else (batch, heads, queries, width),
        (batch, shared, total, size),
        (batch, shared, total, width),
        (batch, heads, queries, total),
    ]
    return shapes[: len(node.outputs)]


def _attention_dtype(node: Node) -> list[DType]:
    expect_dtype(node, INDEX_TYPES, 6)
    dtype = common_dtype(node, (0, 1, 4), FLOAT_TYPES)
    return [dtype, dtype, common_dtype(node, (2, 5), FLOAT_TYPES), dtype]


def _bias(node: Node, scores: Array, mask: Array | None, past: int, lengths: Array | None) -> Array:
    """What is added to the scores: the mask, and -inf for each key that a query may not see."""
    queries, keys = scores.shape[2:]
    key = np.arange(keys)
    visible = np.ones((), BOOL) if lengths is None else key < lengths.reshape(-1, 1, 1, 1)
    offset = past if lengths is None else lengths.reshape(-1, 1, 1, 1) - queries
    ahead = key - (np.arange(queries)[:, None] + offset)
    if node.attrs.get("is_causal", 0):
        visible = visible & (ahead <= 0)
    if (left := node.attrs.get("left_window_size", -1)) >= 0:
        visible = visible & (ahead >= -left)
    if (right := node.attrs.get("right_window_size", -1)) >= 0:
        visible = visible & (ahead <= right)
    bias = np.where(visible, 0, -np.inf).astype(scores.dtype)
    if mask is None:
        return bias
    added = (np.where(mask, 0, -np.inf) if mask.dtype == BOOL else mask).astype(scores.dtype)
    if added.ndim:
        missing = [(0, 0)] * (added.ndim - 1) + [(0, keys - added.shape[-1])]
        added = np.pad(added, missing, constant_values=-np.inf)
    return np.asarray(bias + added)


def _attention(node: Node, q: Array, k: Array, v: Array, *others: Array | None) -> list[Array]:
    mask, past_key, past_value, lengths = (*others, *[None] * 4)[:4]
    query = _split_heads(node, q, "q_num_heads")
    key, value = (_split_heads(node, x, "kv_num_heads") for x in (k, v))
    if past_key is not None and past_value is not None:
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
    repeats = query.shape[1] // key.shape[1]
    scale = node.attrs["scale"] if "scale" in node.attrs else 1 / math.sqrt(query.shape[3])
    raw = query * scale @ key.repeat(repeats, 1).swapaxes(2, 3)
    cap = node.attrs.get("softcap", 0.0)
    capped = cap * np.tanh(raw / cap) if cap else raw
    bias = _bias(node, raw, mask, 0 if past_key is None else past_key.shape[2], lengths)
    masked = capped + bias
    sees_nothing = np.isneginf(np.broadcast_to(bias, raw.shape)).all(3, keepdims=True)
    weights = np.where(sees_nothing, 0, softmax(masked, 3))
    result = weights @ value.repeat(repeats, 1)
    stage = (raw, capped, masked, weights)[node.attrs.get("qk_matmul_output_mode", 0)]
    return [_merge_heads(result) if q.ndim == 3 else result, key, value, stage]


def _rotated_size(node: Node, size: Dim) -> Dim:
    rotated: Dim = node.attrs.get("rotary_embedding_dim") or size
    if below(size - rotated, 0):
        raise ValueError(f"rotary_embedding_dim {rotated} exceeds the head size {size}")
    return rotated


def _rotary_shape(
    node: Node, x: Operand, cos: Operand, sin: Operand, positions: Operand | None = None
) -> Shape:
    batch, _, length, size = _head_shape(node, x.shape, "num_heads")
    pairs = exact_quotient(_rotated_size(node, size), 2, "the rotated size")
    expect_shape(
        cos, (*(Symbol.unknown() for _ in range(1 if positions else 2)), pairs), "cos_cache"
    )
    expect_shape(sin, cos.shape, "sin_cache")
    rows = positions.shape if positions else cos.shape[:2]
    expect_rank(rows, 2, "position_ids")
    expect_broadcast_to(Operand(rows), (batch, length), "the positions")
    return x.shape


def _rotary(node: Node, x: Array, cos: Array, sin: Array, positions: Array | None = None) -> Any:
    if positions is not None:
        cos, sin = (table[checked_indices(positions, len(table))] for table in (cos, sin))
    heads = _split_heads(node, x, "num_heads")
    result = rotated(heads, cos[:, None], sin[:, None], node.attrs.get("interleaved", 0))
    return _merge_heads(result) if x.ndim == 3 else result


def rotated(heads: Array, cos: Array, sin: Array, interleaved: bool) -> Array:
    """Turns a pair of features for each angle: two neighbours, or one from each half."""
    pairs = cos.shape[-1]
    if interleaved:
        real, imaginary = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        real, imaginary = slice(0, pairs), slice(pairs, 2 * pairs)
    result = heads.copy()
    result[..., real] = cos * heads[..., real] - sin * heads[..., imaginary]
    result[..., imaginary] = sin * heads[..., real] + cos * heads[..., imaginary]
    return result


def _attention_cuts(node: Node, query: Operand, *others: Operand | None) -> Iterator[Cut]:
    axes = [operand and 0 for operand in (query, *others)]
    if len(others) > 2 and (mask := others[2]):
        axes[3] = aligned_axis(mask.shape, (query.shape[0], 1, 1, 1), 0)
    if UNDECIDED not in axes:
        yield Cut(tuple(axes), 0)


def _rotary_cuts(
    node: Node, x: Operand, cos: Operand, sin: Operand, positions: Operand | None = None
) -> Iterator[Cut]:
    axis = aligned_axis((positions or cos).shape[:1], x.shape[:1], 0)
    if axis != UNDECIDED:
        yield Cut((0, None, None, axis) if positions else (0, axis, axis), 0)


OPERATORS = (
    Operator("Attention", _attention_shape, _attention, _attention_dtype, cut=_attention_cuts),
    Operator(
        "RotaryEmbedding",
        _rotary_shape,
        _rotary,
        typed(FLOAT_TYPES, indices=(3,)),
        cut=_rotary_cuts,
    ),
)
