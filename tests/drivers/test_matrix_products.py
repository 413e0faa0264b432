import ml_dtypes
import numpy as np
import pytest

from gerund.drivers.cpu.kernels.matmul import strassen
from tests.drivers.harness import WIDTHS
from tests.lower.lowering import (
    assert_close,
    check_native,
    model_of,
    normal,
    run_native,
    task_types,
    tasks,
)

SIZES = [
    (1, 1, 1),
    (1, 301, 1100),
    (2, 7, 3),
    (3, 33, 65),
    (9, 5, 16),
    (11, 801, 35),
    (139, 67, 150),
]


def product(a, b, constant, body="y = MatMul(a, b)"):
    inputs = {"a": a} if constant else {"a": a, "b": b}
    return model_of(body, inputs, {"b": b} if constant else {}), inputs


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("constant", [True, False])
def test_awkward_sizes(lanes, constant):
    for rows, depth, columns in SIZES:
        check_native(*product(normal(rows, depth), normal(depth, columns), constant), lanes)


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 3, 5, 7), (7, 19)),
        ((2, 1, 5, 7), (3, 7, 19)),
        ((5, 7), (2, 3, 7, 19)),
        ((2, 1, 3, 1, 5, 7), (4, 1, 2, 7, 3)),
        ((7,), (2, 7, 19)),
        ((2, 5, 7), (7,)),
        ((7,), (7,)),
    ],
)
def test_batches_broadcast(a, b, constant):
    check_native(*product(normal(*a), normal(*b, seed=1), constant))


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize(
    ("trans_a", "trans_b", "bias", "constant"),
    [(0, 1, (21,), True), (1, 0, (13, 1), True), (1, 1, (13, 21), False), (0, 0, (), False)],
)
def test_gemm(trans_a, trans_b, bias, constant, optimisation):
    a, b = normal(*(13, 37)[:: 1 - 2 * trans_a]), normal(*(37, 21)[:: 1 - 2 * trans_b])
    body = f"y = Gemm<alpha=0.3, beta=-2.0, transA={trans_a}, transB={trans_b}>(a, b, c)"
    inputs = {"a": a, "c": normal(*bias)} | ({} if constant else {"b": b})
    check_native(model_of(body, inputs, {"b": b} if constant else {}), inputs, None, optimisation)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_transposes_and_scales_are_absorbed(lanes):
    body = "s = Div(a, four) t = Transpose<perm=[0,2,1]>(b) u = Mul(four, t) y = MatMul(s, u)"
    inputs = {"a": normal(2, 5, 19), "b": normal(2, 70, 19)}
    graph = check_native(model_of(body, inputs, {"four": 4.0}), inputs, lanes)
    assert task_types(graph) == ["MatMul"]


def test_a_transpose_of_batch_axes_is_not_absorbed():
    body = "t = Transpose<perm=[1,0,2]>(b) y = MatMul(a, t)"
    graph = check_native(*product(normal(4, 4, 4), normal(4, 4, 4, seed=1), False, body))
    assert task_types(graph) == ["Transpose", "MatMul"]


@pytest.mark.parametrize("shape", [(19,), (2, 1, 5, 1), (3, 1, 19), (2, 3, 5, 19)])
def test_epilogue_operands_broadcast(shape):
    inputs = {"a": normal(2, 3, 5, 7), "c": normal(*shape)}
    model = model_of("p = MatMul(a, b) s = Sub(c, p) y = Relu(s)", inputs, {"b": normal(7, 19)})
    assert task_types(check_native(model, inputs)) == ["MatMul"]


def test_an_epilogue_crosses_the_reshape_after_a_flattened_gemm():
    inputs = {"x": normal(2, 5, 8)}
    body = "f = Reshape(x, flat) g = Gemm(f, w, c) r = Reshape(g, back) y = Add(r, x)"
    constants = {"flat": [-1, 8], "back": [2, 5, 8], "w": normal(8, 8), "c": normal(8)}
    assert task_types(check_native(model_of(body, inputs, constants), inputs)) == ["Gemm"]


@pytest.mark.parametrize(("columns", "counts"), [(37, [3]), (36, [1, 2])])
def test_like_products_of_one_operand_merge(columns, counts):
    inputs = {"x": normal(2, 7, 20)}
    body = " ".join(f"p{n} = MatMul(x, w{n}) {n} = Add(p{n}, b{n})" for n in "qkv")
    constants = {}
    for seed, (name, size) in enumerate({"q": columns, "k": 37, "v": 37}.items()):
        constants |= {f"w{name}": normal(20, size, seed=seed), f"b{name}": normal(size, seed=seed)}
    graph = check_native(model_of(body, inputs, constants, "q k v"), inputs)
    assert sorted(len(node.outputs) for node in tasks(graph)) == counts


@pytest.mark.parametrize("constant", [True, False])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_rounded_once(dtype, constant):
    a, b = normal(7, 301, dtype=dtype), normal(301, 19, dtype=dtype)
    run = run_native(*product(a, b, constant))
    assert run.outputs[0].dtype == dtype
    wanted = a.astype(np.float64) @ b.astype(np.float64)
    assert_close(run.outputs, [wanted], float(ml_dtypes.finfo(dtype).eps) / 2)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, -3e38])
def test_the_guard_sees_what_an_epilogue_hides(bad):
    a = normal(7, 9)
    a[6, 8] = bad
    b = np.full((9, 19), 2, np.float32)
    run = run_native(*product(a, b, True, "p = MatMul(a, b) y = Relu(p)"))
    assert run.tripped
    assert np.isfinite(run.outputs[0][:6]).all()


def test_the_guard_sees_a_float16_overflow_but_not_the_padding():
    a = np.full((3, 8), 100, np.float16)
    assert run_native(*product(a, a.T.copy(), True)).tripped
    body = "p = MatMul(a, b) y = Reciprocal(p)"
    assert not run_native(*product(a, a.T.copy(), True, body)).tripped


@pytest.mark.parametrize("lanes", WIDTHS)
def test_a_row_has_the_same_bits_alone_and_among_others(lanes):
    a, b = normal(9, 901), normal(901, 700)
    alone, together = (run_native(*product(x, b, True), lanes).outputs[0] for x in (a[4:5], a))
    np.testing.assert_array_equal(alone, together[4:5])


def row_errors(found, wanted):
    return np.linalg.norm(found - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_large_products_keep_each_row_accurate_beside_a_far_larger_one(lanes):
    for rows, depth, columns in [(48, 256, 256), (61, 1040, 273), (197, 400, 530)]:
        a, b = normal(rows, depth), normal(depth, columns)
        assert strassen.suits(b)
        a *= (10.0 ** np.random.default_rng(0).uniform(-30, 30, (rows, 1))).astype(np.float32)
        run = run_native(*product(a[None], b, True), lanes)
        assert row_errors(run.outputs[0], a.astype(np.float64) @ b).max() < 3e-6
        assert not run.tripped


def test_special_rows_of_a_large_product_stay_to_themselves():
    a, b = normal(50, 256), normal(256, 260)
    a[0], a[5, 3], a[8, 200], a[49, 7] = 0, np.nan, np.inf, -np.inf
    run = run_native(*product(a[None], b, True))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(run.outputs[0][0], a.astype(np.float64) @ b, atol=2e-4)
    assert run.tripped
    assert not run.outputs[0][0, 0].any()


def test_uneven_or_sparse_weights_get_the_plain_product():
    a, b = normal(50, 256), normal(256, 256)
    identity = np.eye(256, dtype=np.float32)
    np.testing.assert_array_equal(run_native(*product(a[None], identity, True)).outputs[0][0], a)
    small_column = b * np.where(np.arange(256) == 3, np.float32(1e-6), 1)
    found = run_native(*product(a[None], small_column, True)).outputs[0][0]
    assert row_errors(found.T, (a.astype(np.float64) @ small_column).T).max() < 3e-6
    a[:, 3] *= 1e6
    found = run_native(*product(a[None], small_column.T.copy(), True)).outputs[0][0]
    assert row_errors(found, a.astype(np.float64) @ small_column.T).max() < 3e-6
