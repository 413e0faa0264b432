"""ONNX Runtime's attention and embedding operators, with their masks and pasts."""

import numpy as np
import onnx
import pytest

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.compiler.contrib_calls import (
    F,
    assert_like_onnxruntime,
    call,
    named,
    quantized,
    scales,
    signed,
    steps,
    with_free_sizes,
)
from tests.compiler.support import refusal
from tests.runtime.support import floats


def int32(*rows):
    return np.array(rows, np.int32)


# Two rows of three tokens, in two heads of four features.
X, WEIGHTS, BIAS = floats(2, 3, 6), floats(6, 24) / 2, floats(24)
PAST, PRESENT = floats(2, 2, 2, 2, 4), ("y", "present")
LEFT_PADDED, WITH_PAST = int32([0, 0, 1], [1, 1, 1]), int32([0, 1, 1, 1, 1], [1, 1, 1, 1, 0])
Q, K, V = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 8)[::-1]
CACHES = "y", "keys", "values"
PLACES = steps(3, 2, 3).astype(np.int64) % 9


def attention(*rest, x=X, weights=WEIGHTS, bias=BIAS, **attrs):
    return call("Attention", x, weights, bias, *rest, fed=(0, 3, 4, 5), num_heads=2, **attrs)


def multi_head(*inputs, **attrs):
    return call("MultiHeadAttention", *inputs, fed=(0, 1, 2, 4, 5, 6, 7), num_heads=2, **attrs)


def quantized_attention(scale, mask=None, past=None, **attrs):
    (x, x_scale, x_zero), (w, w_scale, w_zero) = (
        quantized(2, 3, 6, scale=0.01),
        signed(6, 24, scale=scale),
    )
    inputs = x, w, BIAS, x_scale, w_scale, mask, x_zero, w_zero + 2, past
    return call("QAttention", *inputs, fed=(0, 5, 8), num_heads=2, **attrs)


def rotary(x, positions, pairs, op_type="RotaryEmbedding", **attrs):
    tables = floats(9, pairs), floats(9, pairs)[::-1]
    return call(op_type, x, np.array(positions), *tables, fed=(0, 1), **attrs)


IDS, SEGMENTS = int32([4, 0, 6], [1, 1, 2]), int32([0, 0, 1], [0, 1, 1])
TABLES, NORM = (floats(7, 8), floats(5, 8), floats(2, 8)), (scales(8), floats(8))


def embed(segments, *rest, outputs=("y", "lengths")):
    inputs = IDS, segments, *TABLES[:2], None if segments is None else TABLES[2], *NORM, *rest
    return call("EmbedLayerNormalization", *inputs, fed=(0, 1, 7, 8), outputs=outputs, epsilon=0.1)


ATTENTION = [
    attention(),
    attention(int32(3, 1)),
    attention(int32(3, 2, 1, 0)),
    attention(int32(2, 1, 0, 2, 3, 0, 2, 3)),
    attention(int32(0, 7), mask_filter_value=-3.0),
    attention(LEFT_PADDED, scale=0.3),
    attention(int32([0, 0, 0], [1, 2, 0]), mask_filter_value=float(np.finfo(F).min)),
    attention((steps(2, 3, 3) % 2).astype(np.int32), mask_filter_value=-2.0, unidirectional=1),
    attention(LEFT_PADDED, unidirectional=1, mask_filter_value=-50.0),
    attention(None, None, floats(1, 2, 3, 3), unidirectional=1),
    attention(LEFT_PADDED, None, floats(2, 1, 3, 3)),
    attention(outputs=PRESENT),
    attention(WITH_PAST, PAST, unidirectional=1, outputs=PRESENT),
    attention(int32(3, 2), PAST, x=X[:, :1], unidirectional=1, outputs=PRESENT),
    attention(None, floats(2, 2, 2, 0, 4), unidirectional=1, outputs=PRESENT),
    attention(qkv_hidden_sizes=[6, 6, 12]),
    attention(int32(3, 1), x=X.astype("e"), weights=WEIGHTS.astype("e"), bias=BIAS.astype("e")),
    quantized_attention(F(0.02), int32(2, 3)),
    quantized_attention(scales(24), WITH_PAST, PAST, unidirectional=1, outputs=PRESENT),
    multi_head(Q, K, V),
    multi_head(Q, K, floats(2, 5, 4), floats(20), int32(5, 2)),
    multi_head(Q, K, V, BIAS, WITH_PAST, floats(1, 2, 3, 5), outputs=CACHES, scale=0.2),
    multi_head(Q, K, V, None, (steps(2, 3, 5) > 60).astype(np.int32)),
    multi_head(Q, K, V, unidirectional=1),
    multi_head(Q[:, :1], K, V, unidirectional=1),
    multi_head(Q, floats(2, 2, 5, 4), floats(2, 2, 5, 4)[::-1], BIAS * (np.arange(24) < 8)),
    multi_head(Q, floats(2, 2, 5, 4), floats(2, 2, 5, 4)[::-1], BIAS),
    multi_head(
        Q, K[:, :3], V[:, :3], BIAS, WITH_PAST, None, *PAST, unidirectional=1, outputs=CACHES
    ),
    rotary(Q, [[0, 1, 2], [8, 3, 3]], 2, num_heads=2),
    rotary(Q, [4], 2, num_heads=2, interleaved=1),
    rotary(Q, [[0, 1, 2], [8, 3, 3]], 1, num_heads=2, rotary_embedding_dim=2),
    rotary(floats(2, 3, 5, 4), [2], 2),
    rotary(Q, [4], 2, num_heads=2, scale=0.5),
    rotary(floats(2, 3, 32), PLACES, 8, "MRotaryEmbedding", num_heads=2, mrope_section=[2, 5, 1]),
    rotary(
        *(floats(2, 2, 3, 16), PLACES, 7, "MRotaryEmbedding"),
        **{"num_heads": 2, "rotary_embedding_dim": 14, "interleaved": 1, "scale": 0.5},
        **{"mrope_section": [4, 2, 1], "mrope_layout": 1},
    ),
    embed(SEGMENTS, int32([1, 1, 0], [1, 0, 0])),
    embed(SEGMENTS, LEFT_PADDED, int32([4, 2, 0]), outputs=("y", "lengths", "total")),
    embed(None),
    call(
        "QEmbedLayerNormalization",
        *(IDS, SEGMENTS, steps(7, 8), steps(5, 8), steps(2, 8), steps(8), steps(8)[::-1]),
        *(int32([1, 1, 0], [1, 0, 0]), *scales(5), *steps(5)),
        fed=(0, 1, 7),
        outputs=("y", "lengths"),
    ),
]


@pytest.mark.parametrize(("model", "inputs"), named(ATTENTION))
def test_an_expansion_gives_onnxruntimes_answer_at_fixed_and_free_sizes(model, inputs):
    assert_like_onnxruntime(model, inputs, "emulator")
    assert_like_onnxruntime(with_free_sizes(model), inputs, "emulator")


def test_multi_head_attention_gives_its_masked_scores():
    outputs = *CACHES, "scores"
    model, inputs = multi_head(Q, K, V, None, WITH_PAST, outputs=outputs, mask_filter_value=-9.0)
    # ONNX Runtime does not infer this type.
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_like_onnxruntime(model, inputs, "emulator")


def test_a_mask_of_one_column_hides_nothing():
    assert_like_onnxruntime(*attention(int32([0], [1]), mask_filter_value=-3e38), "emulator")


def test_rotary_heads_are_counted_from_the_tables():
    assert_like_onnxruntime(*rotary(Q, [1], 2), "emulator")


@pytest.mark.parametrize(
    ("model", "inputs"),
    named(
        [
            attention(int32(3, 1)),
            attention(WITH_PAST, PAST, unidirectional=1, outputs=PRESENT),
            multi_head(Q, K, V, BIAS, WITH_PAST, floats(1, 2, 3, 5)),
        ]
    ),
)
def test_attention_reaches_the_fused_kernel(model, inputs):
    with LoadedModel(compile_model(model), LoadOptions("cpu")) as loaded:
        (segment,) = loaded.describe_plan({name: x.shape for name, x in inputs.items()})["segments"]
    assert {task["kind"] for task in segment["tasks"]} == {"kernel"}
    assert [task["kernel"] for task in segment["tasks"]].count("attention") == 1
    assert_like_onnxruntime(model, inputs, "cpu")


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (attention(do_rotary=1), "unsupported: Attention 'Attention': do_rotary is not"),
        (attention(past_present_share_buffer=1), "past_present_share_buffer is not supported"),
        (attention(np.ones((2, 1, 3, 3), np.int32)), "a mask of rank 4 is not supported"),
        (attention(qkv_hidden_sizes=[7, 7, 10]), "hidden size of 7 does not divide into 2 heads"),
        (rotary(Q, [0], 2, num_heads=2, rotary_embedding_dim=2), "a table wider than what is"),
        (multi_head(Q, K, V, *[None] * 3, *PAST), "a past without a present is not supported"),
        (call("Attention", X, WEIGHTS), "lacks its attribute num_heads"),
        (multi_head(floats(2, 3, 2, 3, 4)), "packing the key or value into another input"),
        (multi_head(Q, K, V, *[None] * 3, *PAST, int32(1)), "past_sequence_length is not"),
    ],
    ids=lambda _: "",
)
def test_other_forms_are_refused_at_load(case, message):
    assert message in refusal(compile_model, case[0])
