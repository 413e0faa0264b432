import numpy as np
import pytest

from tests.drivers.harness import WIDTHS
from tests.lower.lowering import (
    assert_close,
    check_native,
    model_of,
    normal,
    reference,
    run_native,
    task_types,
)

SPLIT = (
    "qt = Transpose<perm=[0,2,1,3]>(q) kt = Transpose<perm=[0,2,3,1]>(k) "
    "vt = Transpose<perm=[0,2,1,3]>(v) "
)
SCORES = "s = MatMul(qt, kt) d = Div(s, root) t = Add(d, mask) "
MIX = "p = Softmax(t) o = MatMul(p, vt) y = Transpose<perm=[0,2,1,3]>(o)"
CLEANED = MIX.replace("o = MatMul(p,", "n = IsNaN(p) c = Where(n, zero, p) o = MatMul(c,")
NUMBERS = {"root": 3.0, "zero": 0.0, "low": -np.inf}


def operands(queries=5, keys=7, depth=9, features=9, dtype=np.float32):
    mask = np.zeros((2, 1, 1, keys), dtype)
    mask[1, ..., keys // 2 + 1 :] = -np.inf
    return {
        "q": normal(2, queries, 3, depth, dtype=dtype),
        "k": normal(2, keys, 3, depth, seed=1, dtype=dtype),
        "v": normal(2, keys, 3, features, seed=2, dtype=dtype),
        "mask": mask,
    }


@pytest.mark.parametrize("lanes", WIDTHS)
def test_awkward_sizes_with_padding(lanes):
    dims = {"q": "bqhd", "k": "bkhd", "v": "bkhf", "mask": ("b", 1, 1, "k")}
    for sizes in [(1, 1, 1, 1), (1, 150, 64, 137), (2, 17, 5, 3), (3, 3, 33, 70), (77, 67, 16, 32)]:
        inputs = operands(*sizes)
        model = model_of(
            SPLIT + SCORES + MIX, inputs, NUMBERS, dims={n: tuple(d) for n, d in dims.items()}
        )
        assert task_types(check_native(model, inputs, lanes)) == ["Attention"]


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(qt, root) b = Div(kt, root) s = MatMul(a, b) t = Add(mask, s) " + MIX,
        "s = MatMul(qt, kt) w = Where(causal, s, low) t = Add(w, mask) " + MIX,
        "s = MatMul(qt, kt) d = Div(s, root) c = Tanh(d) t = Mul(c, root) " + MIX,
        "t = MatMul(qt, kt) " + MIX,
        SCORES + CLEANED,
    ],
)
def test_spellings(body):
    inputs, causal = operands(), np.tril(np.ones((5, 7), bool))
    graph = check_native(model_of(SPLIT + body, inputs, NUMBERS | {"causal": causal}), inputs)
    assert task_types(graph) == ["Attention"]


@pytest.mark.parametrize("queries", [1, 9])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_keys_that_arrive_transposed_and_broadcast(batch, queries):
    shared = (1,) * len(batch)
    inputs = {
        "q": normal(*batch, queries, 6),
        "k": normal(*shared, 6, 75),
        "v": normal(*batch, 75, 4),
    }
    model = model_of("s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)", inputs)
    assert task_types(check_native(model, inputs)) == ["Attention"]


def test_grouped_heads_are_not_repeated_in_memory():
    inputs = {"q": normal(2, 6, 5, 8), "k": normal(2, 2, 7, 8), "v": normal(2, 2, 7, 8, seed=1)}
    body = " ".join(
        f"{n}1 = Unsqueeze({n}, axis) {n}2 = Expand({n}1, wide) {n}3 = Reshape({n}2, merged)"
        for n in "kv"
    )
    body += " kt = Transpose<perm=[0,1,3,2]>(k3) s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, v3)"
    constants = {"axis": [2], "wide": [2, 2, 3, 7, 8], "merged": [2, 6, 7, 8]}
    assert task_types(check_native(model_of(body, inputs, constants), inputs)) == ["Attention"]
    # Repeating all the heads in turn pairs them with other queries.
    tiled = model_of(body, inputs, constants | {"axis": [1], "wide": [2, 3, 2, 7, 8]})
    assert task_types(check_native(tiled, inputs)).count("Expand") == 2


def test_keys_transposed_between_reshapes():
    inputs = {"q": normal(2, 3, 5, 8), "k": normal(2, 3, 7, 8), "v": normal(2, 3, 7, 8, seed=1)}
    body = (
        "f = Reshape(k, flat) t = Transpose<perm=[0,2,1]>(f) kt = Reshape(t, back) "
        "s = MatMul(q, kt) p = Softmax(s) y = MatMul(p, v)"
    )
    model = model_of(body, inputs, {"flat": [-1, 7, 8], "back": [2, 3, 8, 7]})
    assert task_types(check_native(model, inputs)) == ["Attention"]


@pytest.mark.parametrize(
    ("mix", "outputs"),
    [
        (MIX.replace("Softmax", "Softmax<axis=2>"), "y"),
        (MIX, "y p"),
        (MIX, "y s"),
        (CLEANED.replace("zero", "root"), "y"),
    ],
)
def test_near_misses_stay_apart(mix, outputs):
    inputs = operands() | {"mask": normal(2, 1, 1, 7)}
    graph = check_native(model_of(SPLIT + SCORES + mix, inputs, NUMBERS, outputs), inputs)
    assert "Softmax" in task_types(graph)


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize(
    ("name", "bad"), [("q", np.nan), ("k", np.inf), ("k", -np.inf), ("v", np.inf), ("mask", np.inf)]
)
def test_the_guard_trips_even_behind_the_mask(name, bad, queries):
    inputs = operands(queries)
    inputs["q"] = np.abs(inputs["q"])
    inputs[name].flat[-1] = bad
    assert run_native(model_of(SPLIT + SCORES + MIX, inputs, NUMBERS), inputs).tripped


@pytest.mark.parametrize(
    ("mix", "last", "trips"),
    [(MIX, -np.inf, True), (CLEANED, -np.inf, False), (CLEANED, np.nan, True)],
)
def test_a_row_that_is_all_masked_is_a_fault_unless_the_model_cleans_it(mix, last, trips):
    inputs = operands()
    inputs["mask"][0] = -np.inf
    inputs["mask"][0, ..., -1] = last
    model = model_of(SPLIT + SCORES + mix, inputs, NUMBERS)
    run = run_native(model, inputs)
    np.testing.assert_allclose(run.outputs[0], reference(model, inputs)[0], atol=1e-5)
    assert run.tripped == trips


@pytest.mark.parametrize("optimisation", [0, 1])
def test_a_float16_mask_that_a_score_pushes_to_minus_infinity(optimisation):
    inputs = operands(dtype=np.float16)
    inputs["mask"] = np.maximum(inputs["mask"], np.float16(-65504))
    inputs["q"], inputs["k"][1, -1] = np.abs(inputs["q"]), -50
    wide = {name: array.astype(np.float32) for name, array in inputs.items()}
    model = model_of(SPLIT + SCORES + MIX, inputs, {"root": np.float16(3)})
    run = run_native(model, inputs, optimisation=optimisation)
    assert_close(run.outputs, reference(model_of(SPLIT + SCORES + MIX, wide, NUMBERS), wide), 2e-3)
    assert not run.tripped
