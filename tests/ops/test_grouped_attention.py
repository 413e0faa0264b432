"""GroupQueryAttention and rotary embeddings against ONNX Runtime, natively and in numpy."""

import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.errors import GerundError
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.compiler.contrib_calls import assert_like_onnxruntime, call
from tests.runtime.support import floats, run_onnxruntime

DEVICES = ("emulator", "cpu")
HEADS, SHARED = 6, 2


def grouped(
    tokens,
    ends,
    past,
    *,
    total=None,
    size=16,
    heads=HEADS,
    dtype=np.float32,
    packed=False,
    pairs=0,
    position_ids=None,
    bias=None,
    sink=False,
    counts=None,
    outputs=("y", "keys", "values"),
    **attrs,
):
    """One call. `ends` has each row's length after the step."""
    batch, total = len(ends), total or max(ends)
    qkv = floats(batch, tokens, (heads + 2 * SHARED) * size).astype(dtype)
    new = [qkv, None, None] if packed else np.split(qkv, np.cumsum([heads, SHARED]) * size, 2)
    pasts = [None] * 2 if past is None else floats(2, batch, SHARED, past, size).astype(dtype)
    angles = floats(200, pairs) * 3
    inputs = [
        *new,
        *pasts,
        np.int32(ends) - 1,
        np.int32(total),
        *(f(angles).astype(dtype) if pairs else None for f in (np.cos, np.sin)),
        None if position_ids is None else np.int64(position_ids),
        None if bias is None else floats(*bias, tokens, total).astype(dtype),
        floats(heads).astype(dtype) if sink else None,
        *([] if counts is None else [None] * 4 + [np.int32(counts)]),
    ]
    attrs |= {"num_heads": heads, "kv_num_heads": SHARED, "do_rotary": int(bool(pairs))}
    fed = (*range(7), 9, 10, 16)
    return call("GroupQueryAttention", *inputs, outputs=outputs, fed=fed, **attrs)


CASES = {
    "a prompt": grouped(70, [70, 70], 0, packed=True, pairs=8),
    "a padded prompt": grouped(5, [5, 2], 0, packed=True, pairs=8),
    "a token for rows of three lengths": grouped(1, [131, 64, 1], 130, packed=True, pairs=8),
    "a later piece of a prompt": grouped(19, [79], 60, packed=True, pairs=8),
    "a past as long as the context": grouped(1, [7, 3], 20, packed=True, pairs=8),
    "a prompt into such a past": grouped(4, [4], 20, packed=True, pairs=8),
    "separate operands and a scale": grouped(3, [8], 5, scale=0.4),
    "a head that fills no whole number of registers": grouped(2, [9], 7, size=88),
    "interleaved and partly rotated": grouped(3, [8], 5, size=32, pairs=8, rotary_interleaved=1),
    "a window": grouped(90, [160], 70, local_window_size=7),
    "a window of whole blocks": grouped(1, [192, 129], 191, local_window_size=7),
    "three queries to a head": grouped(2, [75], 73, size=40, heads=3 * SHARED),
    "eight queries to a head": grouped(2, [75], 73, size=40, heads=8 * SHARED),
    "a cap": grouped(3, [8], 5, softcap=1.5),
    "a bias": grouped(1, [70, 66], 69, bias=(2, HEADS), softcap=1.5),
    "a bias for all heads": grouped(4, [4, 4], 0, bias=(1, 1)),
    "position ids": grouped(1, [8, 5], 7, pairs=8, position_ids=[[90], [3]]),
    "position ids of a prompt": grouped(3, [3, 3], 0, pairs=8, position_ids=[[4, 5, 6]] * 2),
    "sinks": grouped(3, [8], 5, sink=True),
    "a smooth softmax": grouped(3, [8], 5, smooth_softmax=1),
    "both directions": grouped(5, [5, 3], 0, causal=0),
    "pieces of two lengths": grouped(3, [8, 4], 5, counts=[3, 3], packed=True, pairs=8),
    "float16": grouped(19, [79], 60, packed=True, pairs=8, dtype=np.float16),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_it_matches_onnxruntime(case, device):
    assert_like_onnxruntime(*CASES[case], device)


@pytest.mark.parametrize(
    "case",
    [
        grouped(4, [4, 4], None, pairs=8),
        *(grouped(3, [8], 5, outputs="ykvs", qk_output=mode, softcap=1.0) for mode in (1, 2)),
    ],
)
def test_calls_without_a_native_kernel_match_too(case):
    assert_like_onnxruntime(*case, "cpu")


def test_the_usual_call_runs_natively():
    with LoadedModel(compile_model(CASES["a prompt"][0])) as model:
        assert [node["kernel"] for node in model.describe()["kernels"]] == ["cached attention"]


@pytest.mark.parametrize("device", DEVICES)
def test_padding_in_a_later_piece_is_not_attended_to(device):
    model, inputs = grouped(3, [8, 4], 5, counts=[3, 1], pairs=8)
    wanted = run_onnxruntime(model, inputs)["y"]
    with LoadedModel(compile_model(model), LoadOptions(device)) as loaded:
        found = loaded.run(inputs).outputs["y"]
    for row, count in enumerate([3, 1]):
        np.testing.assert_allclose(found[row, :count], wanted[row, :count], atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"i5": [-1, 3]}, "seqlens_k holds -1"),
        ({"i5": [7, 8]}, "seqlens_k holds 8"),
        ({"i5": [7, 2**31 - 1]}, "seqlens_k holds 2147483647"),
        ({"i5": [7, 11], "i6": 12}, "seqlens_k holds 11"),
        ({"i6": 0}, "total_sequence_length is 0"),
        ({"i9": [[5], [200]]}, "position 200 is outside"),
        ({"i9": [[-1], [0]]}, "position -1 is outside"),
    ],
)
def test_lengths_and_positions_that_do_not_fit_are_refused(change, message, device):
    model, inputs = CASES["position ids"]
    inputs = inputs | {name: np.array(x, inputs[name].dtype) for name, x in change.items()}
    with (
        LoadedModel(compile_model(model), LoadOptions(device)) as loaded,
        pytest.raises(GerundError, match=message),
    ):
        loaded.run(inputs)


@pytest.mark.parametrize(
    ("tokens", "end", "capacity", "held"),
    [(3, 3, 4, 3), (9, 9, 4, 4), (1, 12, 4, 4), (1, 7, 6, 4), (1, 9, 6, 6), (5, 14, 6, 5)],
)
def test_a_cache_that_evicts_holds_the_latest_positions(tokens, end, capacity, held):
    window = {"sliding_window_cache": 1, "local_window_size": 4}
    model, inputs = grouped(tokens, [end], capacity, pairs=8, **window)
    wanted = run_onnxruntime(model, inputs)
    with LoadedModel(compile_model(model)) as loaded:
        found = loaded.run(inputs).outputs
    np.testing.assert_allclose(found["y"], wanted["y"], atol=1e-5)
    for name in ("keys", "values"):
        assert found[name].shape == wanted[name].shape
        np.testing.assert_allclose(found[name][:, :, :held], wanted[name][:, :, :held], atol=1e-5)


def test_a_quantised_cache_and_an_unknown_attribute_are_refused_by_name():
    with pytest.raises(GerundError, match="the attribute chunk_size is not supported"):
        compile_model(grouped(1, [3], 2, chunk_size=2)[0])
    model, _ = grouped(1, [3], 2, sink=True)
    model.graph.node[0].input.append("i11")
    with pytest.raises(GerundError, match="k_scale is not supported"):
        compile_model(model)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(
    ("shape", "rotated", "positions"),
    [((2, 3, 5, 26), 26, [[4, 0, 8, 1, 1], [3, 2, 1, 0, 7]]), ((2, 5, 3 * 26), 18, None)],
)
def test_rotary_embedding_matches_onnxruntime(shape, rotated, positions, interleaved):
    angles = floats(9, rotated // 2) if positions else floats(2, 5, rotated // 2)
    inputs = floats(*shape), np.cos(angles), np.sin(angles), *([positions] if positions else [])
    attrs = {"num_heads": 3, "rotary_embedding_dim": rotated, "interleaved": interleaved}
    model, fed = call("RotaryEmbedding", *inputs, domain="", version=23, **attrs)
    assert_like_onnxruntime(model, fed, "cpu")
