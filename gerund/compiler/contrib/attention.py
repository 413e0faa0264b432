"""ONNX Runtime's attention operators, as the products and Softmax that lowering fuses again."""

import math
from typing import NamedTuple

import numpy as np

from gerund.compiler.contrib.body import Body, Expansion, integers
from gerund.compiler.contrib.quantized import product_to_float
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, INT64

_SWAP_HEADS_AND_POSITIONS = (0, 2, 1, 3)


class _Heads(NamedTuple):
    """A tensor of [batch, head, position, feature]."""

    name: str
    # None if only the request tells.
    features: int | None


def _head_count(body: Body) -> int:
    if (count := int(body.required("num_heads"))) < 1:
        raise ValueError(f"num_heads is {count}")
    return count


def _split_heads(body: Body, x: str, hidden: int | None, label: str) -> _Heads:
    count = _head_count(body)
    if hidden is not None and hidden % count:
        raise ValueError(
            f"the {label}'s hidden size of {hidden} does not divide into {count} heads"
        )
    features = hidden and hidden // count
    split = body.reshaped(x, 0, 0, count, features or -1)
    heads = body.op("Transpose", split, perm=_SWAP_HEADS_AND_POSITIONS)
    return _Heads(body.label(heads, label), features)


def _after(body: Body, past: str, new: _Heads) -> _Heads:
    return new._replace(name=body.op("Concat", past, new.name, axis=2)) if past else new


def _key_ranges(body: Body, index: str, x: str, keys: str) -> str:
    """Which keys are kept, from each row's end. With twice as many numbers, the starts follow."""
    positions, bounds = body.counting_to(keys), body.cast(index, INT64)
    if _has_one_number_a_row(body, index, x):
        return body.op("Less", positions, body.unsqueezed(bounds, 1))
    batch, given = body.size(x, 0), body.size(index, 0)

    def column(numbers: str, first: str | Array) -> str:
        part = body.op("Slice", numbers, first, body.op("Add", first, batch))
        return body.op("Reshape", part, body.op("Concat", batch, integers(1), axis=0), allowzero=1)

    has_starts = body.op("Equal", given, body.op("Add", batch, batch))
    then_zeros = body.op("Concat", bounds, body.op("Expand", integers(0), batch), axis=0)
    starts = column(then_zeros, body.op("Where", has_starts, batch, given))
    before_end = body.op("Less", positions, column(bounds, integers(0)))
    return body.op("And", before_end, body.op("GreaterOrEqual", positions, starts))


def _has_one_number_a_row(body: Body, index: str, x: str) -> bool:
    """Knowing it at load keeps the rows independent, so that requests can be batched."""
    source, count = body.value(index).producer, body.fixed_size(index, 0)
    # The optimiser and EmbedLayerNormalization count each row of the model's attention mask.
    if source and source.op_type == "ReduceSum":
        return True
    return count is not None and count == body.fixed_size(x, 0)


def _mask(body: Body, x: str, key: str, past: str, mask: str) -> str:
    """What is added to the scores. `x` has the queries' sizes, and `key` and `past` the keys'.

    Padding only lowers a score, so a row that is all padding still attends to it.
    """
    is_causal, rank = body.attrs.get("unidirectional"), mask and body.rank(mask)
    body.refuse_if(mask and rank not in (1, 2, 3), f"a mask of rank {rank}")
    keys = earlier = ""
    if is_causal or rank == 1:
        earlier = past and body.op("Shape", past, start=-2, end=-1)
        keys = body.plus(body.op("Shape", key, start=-2, end=-1), earlier)
    added: str | Array = np.zeros((), FLOAT32)
    if mask:
        kept = (
            _key_ranges(body, mask, x, keys)
            if rank == 1
            else body.op("Greater", mask, body.number(0, mask))
        )
        kept = body.unsqueezed(kept, 1) if rank == 3 else body.unsqueezed(kept, 1, 2)
        filler = np.array(body.attrs.get("mask_filter_value", -10000), FLOAT32)
        added = body.op("Where", kept, added, filler)
    if is_causal:
        queries = body.size(x, 1)
        own = body.unsqueezed(body.counting_to(queries), 1)
        # The last query sees every key, even if more keys than queries are new.
        is_last = body.op("Equal", own, body.op("Sub", queries, integers(1)))
        reach = body.op("Where", is_last, keys, body.plus(own, earlier))
        ahead = body.op("Greater", body.counting_to(keys), reach)
        added = body.op("Where", ahead, np.array(np.finfo(FLOAT32).min), added)
    return body.label(added, "mask") if isinstance(added, str) else ""


def _attend(
    body: Body, query: _Heads, key: _Heads, value: _Heads, mask: str, bias: str, like: str
) -> tuple[str, str]:
    """The result and the scores. Those are float32 in any model, for the masks' huge numbers."""
    is_narrow = body.dtype(like) != FLOAT32
    scores = body.op("MatMul", query.name, body.op("Transpose", key.name, perm=[0, 1, 3, 2]))
    if is_narrow:
        scores, bias = body.cast(scores, FLOAT32), bias and body.cast(bias, FLOAT32)
    if scale := body.attrs.get("scale") or (query.features and 1 / math.sqrt(query.features)):
        scores = body.op("Mul", scores, np.array(scale, FLOAT32))
    else:
        features = body.cast(body.size(query.name, 3), FLOAT32)
        scores = body.op("Div", scores, body.op("Sqrt", features))
    scores = body.label(body.plus(scores, body.plus(mask, bias) if mask else bias), "scores")
    weights = body.label(body.op("Softmax", scores, axis=-1), "weights")
    if is_narrow:
        weights = body.cast(weights, body.dtype(like))
    mixed = body.op("MatMul", weights, value.name)
    by_position = body.op("Transpose", mixed, perm=_SWAP_HEADS_AND_POSITIONS)
    hidden = value.features * _head_count(body) if value.features else -1
    return body.reshaped(by_position, 0, 0, hidden), scores


def _hidden_sizes(body: Body, weights: str) -> list[int]:
    if sizes := body.attrs.get("qkv_hidden_sizes"):
        if len(sizes) != 3:
            raise ValueError(f"qkv_hidden_sizes is {sizes}, not three sizes")
        return list(sizes)
    total = body.fixed_size(weights, -1)
    body.refuse_if(total is None, "a weight matrix of unknown size")
    return [(total or 0) // 3] * 3


def _thirds(body: Body, merged: str, sizes: list[int]) -> list[str]:
    """The query's, key's and value's columns. Three products cost less than splitting one's."""
    return body.node("Split", 3, merged, integers(*sizes), axis=-1) if merged else [""] * 3


def _self_attention(
    body: Body,
    x: str,
    projected: list[str],
    sizes: list[int],
    masks: tuple[str, str],
    past: str,
    like: str,
) -> list[str]:
    for feature in ("do_rotary", "past_present_share_buffer"):
        body.refuse_if(body.attrs.get(feature), feature)
    query, key, value = (
        _split_heads(body, *part)
        for part in zip(projected, sizes, ("query", "key", "value"), strict=True)
    )
    if past:
        key, value = (
            _after(body, body.op("Gather", past, np.array(half, INT64)), new)
            for half, new in enumerate((key, value))
        )
    mask, bias = masks
    if mask and body.rank(mask) == 2 and body.fixed_size(mask, 1) == 1:
        mask = ""  # It treats all of a row's keys alike.
    result, _ = _attend(body, query, key, value, _mask(body, x, x, past, mask), bias, like)
    if not body.wants(1):
        return [result]
    return [result, body.op("Concat", *(body.unsqueezed(h.name, 0) for h in (key, value)), axis=0)]


def _attention(
    body: Body,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    score_bias: str = "",
    shared_length: str = "",
) -> list[str]:
    sizes = _hidden_sizes(body, weights)
    parts = zip(_thirds(body, weights, sizes), _thirds(body, bias, sizes), strict=True)
    projected = [body.plus(body.op("MatMul", x, matrix), shift) for matrix, shift in parts]
    return _self_attention(body, x, projected, sizes, (mask, score_bias), past, like=x)


def _quantized_attention(
    body: Body,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    w_scale: str,
    mask: str = "",
    x_zero: str = "",
    w_zero: str = "",
    past: str = "",
) -> list[str]:
    sizes = _hidden_sizes(body, weights)

    def thirds(merged: str) -> list[str]:
        is_shared = merged and body.value(merged).shape in ((), (1,))
        return [merged] * 3 if is_shared else _thirds(body, merged, sizes)

    parts = zip(*map(thirds, (weights, w_scale, w_zero, bias)), strict=True)
    projected = [
        product_to_float(body, x, matrix, x_scale, scale, x_zero, zero, shift)
        for matrix, scale, zero, shift in parts
    ]
    return _self_attention(body, x, projected, sizes, (mask, ""), past, like=bias)


def _multi_head_attention(
    body: Body,
    q: str,
    k: str = "",
    v: str = "",
    bias: str = "",
    mask: str = "",
    score_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    shared_length: str = "",
    beams: str = "",
) -> list[str]:
    body.refuse_if(not (k and v), "packing the key or value into another input")
    body.refuse_if(shared_length, "past_sequence_length")
    body.refuse_if(beams, "cache_indirection")
    # ONNX Runtime would ignore the past.
    body.refuse_if(past_key and not (body.wants(1) and body.wants(2)), "a past without a present")
    shifts = [""] * 3
    if bias:
        # The value may be of another size than the query and key.
        hidden = body.op("Shape", q, start=-1)
        rest = body.op("Sub", body.size(bias, 0), body.op("Add", hidden, hidden))
        shifts = body.node("Split", 3, bias, body.op("Concat", hidden, hidden, rest, axis=0))

    def heads(x: str, shift: str, label: str) -> _Heads:
        # Cross attention may be given its cached keys and values, which have had their bias.
        if x != q and body.rank(x) == 4:
            return _Heads(x, body.fixed_size(x, 3))
        return _split_heads(body, body.plus(x, shift), body.fixed_size(x, -1), label)

    query, key, value = map(heads, (q, k, v), shifts, ("query", "key", "value"))
    key, value = _after(body, past_key, key), _after(body, past_value, value)
    added = _mask(body, q, k, past_key, mask)
    result, scores = _attend(body, query, key, value, added, score_bias, like=q)
    return [result, key.name, value.name, body.cast(scores, body.dtype(q)) if body.wants(3) else ""]


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("Attention", _attention),
    ("MultiHeadAttention", _multi_head_attention),
    ("QAttention", _quantized_attention),
)
