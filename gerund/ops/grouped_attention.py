"""ONNX Runtime's GroupQueryAttention: rotation, a key/value cache and attention in one node."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, DType, Node, Shape, Symbol, format_shape
from gerund.graph.dtypes import FLOAT_TYPES, INT32, INT64
from gerund.graph.traced import most
from gerund.ops.attention import rotated
from gerund.ops.core.cuts import UNDECIDED, aligned_axis
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import (
    below,
    common_dtype,
    differ,
    exact_quotient,
    expect_broadcast_to,
    expect_dtype,
    expect_rank,
    expect_shape,
    operands,
    required,
    single,
    static,
)
from gerund.ops.core.special import softmax

# Those of ONNX Runtime 1.32. The last two lines matter only with inputs that are refused.
_ATTRIBUTES = frozenset({
    "num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "sliding_window_cache",
    "softcap", "smooth_softmax", "do_rotary", "rotary_interleaved", "qk_output",
    "k_quant_type", "v_quant_type", "kv_cache_bit_width",
    "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon",
})  # fmt: skip


class Input(IntEnum):
    QUERY = 0
    KEY = 1
    VALUE = 2
    PAST_KEY = 3
    PAST_VALUE = 4
    # For each row, the position of its last token once the step is done.
    SEQLENS_K = 5
    TOTAL_SEQUENCE_LENGTH = 6
    COS_CACHE = 7
    SIN_CACHE = 8
    POSITION_IDS = 9
    ATTENTION_BIAS = 10
    HEAD_SINK = 11
    K_SCALE = 12
    V_SCALE = 13
    Q_NORM_WEIGHT = 14
    K_NORM_WEIGHT = 15
    # For each row, how many of the step's tokens are not padding.
    QUERY_SEQLENS = 16


class Settings(NamedTuple):
    """The node's attributes, with their defaults."""

    heads: int
    shared_heads: int
    causal: bool
    # How many keys a query sees, its own included. 0 is all.
    window: int
    softcap: float
    rotary: bool
    interleaved: bool
    # Whether the softmax has a key that scores 0 and has no value. `HEAD_SINK` sets that score.
    smooth: bool
    # Whether the pasts have a fixed size, and hold only the latest positions.
    evicts: bool

    @staticmethod
    def of(node: Node) -> "Settings":
        attrs = node.attrs
        return Settings(
            required(node, "num_heads"),
            required(node, "kv_num_heads"),
            bool(attrs.get("causal", 1)),
            max(0, attrs.get("local_window_size", -1)),
            max(0.0, attrs.get("softcap", 0.0)),
            attrs.get("do_rotary", 0) == 1,
            attrs.get("rotary_interleaved", 0) == 1,
            attrs.get("smooth_softmax", 0) == 1 or bool(node.optional_input(Input.HEAD_SINK)),
            attrs.get("sliding_window_cache", 0) == 1,
        )


def head_size(node: Node, hidden: Dim) -> Dim:
    """From the last size of the query, which also holds keys and values if those are left out."""
    heads, shared = Settings.of(node)[:2]
    exact_quotient(heads, shared, "num_heads")
    packed = 0 if node.optional_input(Input.KEY) else 2 * shared
    return exact_quotient(hidden, heads + packed, "the query's last size")


def score_scale(node: Node, size: int) -> float:
    return float(node.attrs.get("scale") or 1 / math.sqrt(size))


def _all_inputs(given: tuple[Any, ...]) -> list[Any]:
    return [*given, *[None] * (len(Input) - len(given))]


def _shape(node: Node, *given: Operand | None) -> list[Shape]:
    inputs, settings = _all_inputs(given), Settings.of(node)
    query, key, value, past_key, past_value, last_positions = inputs[:6]
    expect_rank(query.shape, 3, "the query")
    batch, length, hidden = query.shape
    size, shared = head_size(node, hidden), settings.shared_heads
    if below(size, 1):
        raise ValueError(f"the query {format_shape(query.shape)} has no features")
    for pair, names in (((key, value), "key and value"), ((past_key, past_value), "the pasts")):
        if bool(pair[0]) != bool(pair[1]):
            raise ValueError(f"{names} must be given together")
    expect_shape(key, (batch, length, shared * size), "key")
    expect_shape(value, (batch, length, shared * size), "value")
    past: Dim = 0
    if past_key:
        expect_rank(past_key.shape, 4, "past_key")
        past = past_key.shape[2]
        expect_shape(past_key, (batch, shared, past, size), "past_key")
        expect_shape(past_value, (batch, shared, past, size), "past_value")
    if differ(math.prod(last_positions.shape), batch):
        raise ValueError(f"seqlens_k is {format_shape(last_positions.shape)} for {batch} rows")
    expect_shape(inputs[Input.QUERY_SEQLENS], (batch,), "query_seqlens")
    expect_shape(inputs[Input.HEAD_SINK], (settings.heads,), "head_sink")
    total = single(inputs[Input.TOTAL_SEQUENCE_LENGTH], "total_sequence_length")
    if below(total - length, 0):
        raise ValueError(f"total_sequence_length is {total}, but the query has {length} tokens")
    if bias := inputs[Input.ATTENTION_BIAS]:
        expect_rank(bias.shape, 4, "attention_bias")
        expect_shape(bias, (*bias.shape[:2], length, total), "attention_bias")
        expect_broadcast_to(bias, (batch, settings.heads, length, total), "attention_bias")
    if settings.rotary:
        _check_rotary(inputs, batch, length, size)
    is_known = isinstance(total, int) and isinstance(past, int)
    room = most(total, past) if is_known else Symbol.derived("max", total, past)  # type: ignore[arg-type]
    if settings.evicts and (not settings.window or below(past, settings.window)):
        raise ValueError(
            f"sliding_window_cache needs a past of at least local_window_size ({settings.window}) "
            f"positions, not {past}"
        )
    present = (batch, shared, past if settings.evicts else room, size)
    shapes: list[Shape] = [(batch, length, settings.heads * size), present, present]
    return [*shapes, (batch, settings.heads, length, total)][: len(node.outputs)]


def _check_rotary(inputs: list[Any], batch: Dim, length: Dim, size: Dim) -> None:
    cos, sin = inputs[Input.COS_CACHE], inputs[Input.SIN_CACHE]
    if not (cos and sin):
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    expect_rank(cos.shape, 2, "cos_cache")
    expect_shape(sin, cos.shape, "sin_cache")
    if below(size - 2 * cos.shape[1], 0):
        raise ValueError(f"cos_cache rotates {2 * cos.shape[1]} features; a head has {size}")
    expect_shape(inputs[Input.POSITION_IDS], (batch, length), "position_ids")


def _dtype(node: Node) -> DType:
    refused = [i.name.lower() for i in list(Input)[12:16] if node.optional_input(i)]
    if Settings.of(node).evicts and (node.optional_input(Input.ATTENTION_BIAS) or node.outputs[3:]):
        refused.append("sliding_window_cache with attention_bias or output_qk")
    refused += [f"the attribute {name}" for name in node.attrs if name not in _ATTRIBUTES]
    if refused:
        raise GerundError(Code.UNSUPPORTED, f"{node}: {refused[0]} is not supported")
    counts = (Input.SEQLENS_K, Input.TOTAL_SEQUENCE_LENGTH, Input.QUERY_SEQLENS)
    expect_dtype(node, frozenset({INT32}), *counts)
    expect_dtype(node, frozenset({INT64}), Input.POSITION_IDS)
    floats = (*range(5), Input.COS_CACHE, Input.SIN_CACHE, Input.ATTENTION_BIAS, Input.HEAD_SINK)
    return common_dtype(node, floats, FLOAT_TYPES)


def describe_bad_length(last_position: int) -> str:
    return (
        f"seqlens_k holds {last_position}, which does not fit total_sequence_length, the past "
        "and the query: it is the count of a row's past and new tokens, less one"
    )


def describe_bad_position(position: int) -> str:
    return f"the position {position} is outside cos_cache and sin_cache"


def _rotary_positions(inputs: list[Any], positions: Array) -> Array:
    given = inputs[Input.POSITION_IDS]
    if given is not None:
        is_prompt = positions.shape[1] == inputs[Input.TOTAL_SEQUENCE_LENGTH].item()
        positions = given.ravel()[:1] + positions if is_prompt else given
    if (outside := positions[(positions < 0) | (positions >= len(inputs[Input.COS_CACHE]))]).size:
        raise ValueError(describe_bad_position(outside[0]))
    return positions


def _attend(node: Node, *given: Array | None) -> list[Array]:
    inputs, settings = _all_inputs(given), Settings.of(node)
    packed, key, value, past_key, past_value = inputs[:5]
    _shape(node, *operands(*given))
    batch, length, hidden = packed.shape
    heads, shared, (size,) = *settings[:2], static([head_size(node, hidden)])
    if key is not None:
        packed = np.concatenate([packed, key, value], 2)
    by_head = packed.reshape(batch, length, heads + 2 * shared, size).swapaxes(1, 2)
    query, key, value = np.split(by_head, [heads, heads + shared], 1)

    total = inputs[Input.TOTAL_SEQUENCE_LENGTH].item()
    past = 0 if past_key is None else past_key.shape[2]
    room = past + length if settings.evicts else max(total, past)
    starts, ends = _extents(inputs, total if settings.evicts else min(past, room - length))
    positions = starts[:, None] + np.arange(length)
    if settings.rotary:
        places = _rotary_positions(inputs, positions)
        cos, sin = (inputs[i][places][:, None] for i in (Input.COS_CACHE, Input.SIN_CACHE))
        query, key = (rotated(x, cos, sin, settings.interleaved) for x in (query, key))
        # Attention reads the keys as the cache holds them.
        key = key.astype(node.input(Input.QUERY).dtype).astype(query.dtype)

    # From here on, positions count from the first that the past holds.
    evicted = np.array([start - _held(settings, start, past) for start in starts], INT64)
    whole = np.zeros((2, batch, shared, room, size), query.dtype)
    presents = np.zeros((2, *past_key.shape), query.dtype) if settings.evicts else whole
    for row, (start, end) in enumerate(zip(starts - evicted, ends - evicted, strict=True)):
        if start:
            whole[:, row, :, :start] = past_key[row, :, :start], past_value[row, :, :start]
        whole[:, row, :, start : start + length] = key[row], value[row]
        if settings.evicts:
            held = _held(settings, ends[row], past)
            presents[:, row, :, :held] = whole[:, row, :, end - held : end]
    count = room if settings.evicts else total
    keys, values = whole[:, :, :, :count].repeat(heads // shared, 2)
    scores = query @ keys.swapaxes(2, 3) * score_scale(node, size)
    visible = _visible(settings, positions - evicted[:, None], ends - evicted, count)
    shown, weights = _weigh(settings, inputs, scores, visible)
    mixed = (weights @ values).swapaxes(1, 2).reshape(batch, length, heads * size)
    return [mixed, *presents, weights if node.attrs.get("qk_output") == 2 else shown]


def _extents(inputs: list[Any], latest_start: int) -> tuple[Array, Array]:
    """How many positions each row has before the step, and after it."""
    batch, length, _ = inputs[Input.QUERY].shape
    ends = inputs[Input.SEQLENS_K].reshape(batch).astype(INT64) + 1
    counts = inputs[Input.QUERY_SEQLENS]
    counts = np.minimum(length, ends) if counts is None else counts
    starts = ends - counts
    wrong = (ends < 1) | (ends > inputs[Input.TOTAL_SEQUENCE_LENGTH].item())
    wrong |= (counts < 0) | (counts > length) | (starts < 0) | (starts > latest_start)
    if wrong.any():
        raise ValueError(describe_bad_length(ends[wrong][0] - 1))
    return starts, ends


def _held(settings: Settings, length: int, capacity: int) -> int:
    """How many of a row's latest positions its cache holds.

    A full cache that evicts drops at once all that the next token will not see.
    """
    if not settings.evicts or length <= capacity:
        return length
    return capacity - (capacity - length) % (capacity - settings.window + 1)


def _weigh(
    settings: Settings, inputs: list[Any], scores: Array, visible: Array
) -> tuple[Array, Array]:
    """The finished scores, with 0 for a key that is not visible, and their softmax."""
    if settings.softcap:
        scores = settings.softcap * np.tanh(scores / settings.softcap)
    if (bias := inputs[Input.ATTENTION_BIAS]) is not None:
        scores = scores + bias
    shown, scores = (np.where(visible, scores, filler) for filler in (0, -np.inf))
    if settings.smooth:
        sink, extra = inputs[Input.HEAD_SINK], np.zeros((*scores.shape[:3], 1), scores.dtype)
        scores = np.concatenate([scores, extra if sink is None else extra + sink[:, None, None]], 3)
    return shown, softmax(scores, 3)[..., : shown.shape[3]]


def _visible(settings: Settings, positions: Array, ends: Array, total: int) -> Array:
    """[batch, 1, query, key]. Padding after a row's last token sees what that token sees."""
    limits = np.broadcast_to(ends[:, None], positions.shape)
    if settings.causal:
        limits = np.minimum(positions + 1, limits)
    behind = limits[:, None, :, None] - np.arange(total)
    return np.asarray((behind > 0) & (behind <= (settings.window or total)))


def _cuts(node: Node, *given: Operand | None) -> Iterator[Cut]:
    inputs = _all_inputs(given)
    by_row = {*range(6), Input.POSITION_IDS, Input.QUERY_SEQLENS}
    axes = [0 if operand and index in by_row else None for index, operand in enumerate(inputs)]
    if bias := inputs[Input.ATTENTION_BIAS]:
        axes[Input.ATTENTION_BIAS] = aligned_axis(bias.shape, (inputs[0].shape[0], 1, 1, 1), 0)
    # Every row of a prompt starts at the first row's position id.
    if UNDECIDED not in axes and not inputs[Input.POSITION_IDS]:
        yield Cut(tuple(axes[: len(given)]), 0)


OPERATORS = (
    Operator(
        "GroupQueryAttention",
        _shape,
        _attend,
        _dtype,
        needs=(Input.TOTAL_SEQUENCE_LENGTH,),
        extends=((1, Input.PAST_KEY), (2, Input.PAST_VALUE)),
        cut=_cuts,
        domain="com.microsoft",
    ),
)
