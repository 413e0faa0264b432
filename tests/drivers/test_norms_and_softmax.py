import numpy as np
import pytest

from tests.drivers.harness import WIDTHS
from tests.lower.lowering import (
    assert_close,
    check_native,
    model_of,
    normal,
    run_native,
    task_types,
)

CENTRE = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) "
VARIANCE = "p = Pow(d, two) v = ReduceMean<axes=[2]>(p) e = Add(v, epsilon) "
DIVIDE = "r = Sqrt(e) n = Div(d, r) "
AFFINE = "g = Mul(gain, n) y = Add(g, bias)"
LAYER_NORM = CENTRE + VARIANCE + DIVIDE + AFFINE
RMS = VARIANCE.replace("(d,", "(x,")


def constants(size, dtype=np.float32):
    numbers = {"one": 1, "two": 2, "four": 4, "epsilon": 1e-3, "minus_half": -0.5}
    vectors = {"gain": normal(size, dtype=dtype), "bias": normal(size, seed=1, dtype=dtype)}
    return {name: dtype(number) for name, number in numbers.items()} | vectors


@pytest.mark.parametrize("lanes", WIDTHS)
def test_layer_norm_takes_the_residual_add(lanes):
    for shape in [(1, 1, 2), (2, 3, 37), (3, 50, 131)]:
        inputs = {"a": normal(*shape) + 10, "b": normal(*shape[1:], seed=1)}
        model = model_of("x = Add(a, b) " + LAYER_NORM, inputs, constants(shape[-1]))
        assert task_types(check_native(model, inputs, lanes)) == ["LayerNormalization"]


@pytest.mark.parametrize(
    ("body", "op_type"),
    [
        (LAYER_NORM.replace("Pow(d, two)", "Mul(d, d)"), "LayerNormalization"),
        (CENTRE + VARIANCE + "r = Pow(e, minus_half) y = Mul(r, d)", "LayerNormalization"),
        (RMS + "r = Sqrt(e) i = Div(one, r) n = Mul(x, i) y = Mul(gain, n)", "RMSNormalization"),
        (RMS + "r = Sqrt(e) i = Reciprocal(r) y = Mul(i, x)", "RMSNormalization"),
        (RMS + "r = Sqrt(e) y = Div(x, r)", "RMSNormalization"),
    ],
)
def test_spellings(body, op_type):
    inputs = {"x": normal(2, 3, 21) + 1}
    assert task_types(check_native(model_of(body, inputs, constants(21)), inputs)) == [op_type]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (LAYER_NORM.replace("axes=[-1]", "axes=[1]"), "y"),
        (LAYER_NORM.replace("axes=[2]", "axes=[1]"), "y"),
        (LAYER_NORM.replace("axes=[2]", "axes=[2], keepdims=0"), "y"),
        (LAYER_NORM.replace("two", "four"), "y"),
        (LAYER_NORM.replace("Div(d, r)", "Div(x, r)"), "y"),
        (LAYER_NORM.replace("Sub(x, m)", "Sub(m, x)"), "y"),
        (CENTRE + VARIANCE + "r = Sqrt(e) i = Div(two, r) y = Mul(d, i)", "y"),
        (LAYER_NORM, "y d"),
        (LAYER_NORM, "y m"),
        (LAYER_NORM, "y v"),
    ],
)
def test_near_misses_are_not_layer_norms(body, outputs):
    inputs = {"x": normal(5, 5, 5) + 1}
    graph = check_native(model_of(body, inputs, constants(5), outputs), inputs)
    assert "LayerNormalization" not in task_types(graph)


@pytest.mark.parametrize("optimisation", [0, 1])
@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization<axis=1, epsilon=0.1>(x, gain, bias)",
        "y = LayerNormalization<axis=-2>(x, gain)",
        "y = RMSNormalization<axis=1>(x, gain)",
    ],
)
def test_operators_over_two_axes(body, optimisation):
    inputs = {"x": normal(4, 3, 7), "gain": normal(3, 7), "bias": normal(3, 7, seed=1)}
    check_native(model_of(body, inputs, opset=23), inputs, optimisation=optimisation)


def test_a_float16_square_overflows_only_where_it_is_stored():
    inputs = {"x": normal(1, 2, 9, dtype=np.float16) * 400}
    model = model_of(RMS + "r = Sqrt(e) y = Div(x, r)", inputs, constants(9, np.float16))
    x = inputs["x"].astype(np.float64)
    fused = run_native(model, inputs)
    assert_close(fused.outputs, [x / np.sqrt((x * x).mean(-1, keepdims=True))], 1e-3)
    assert not fused.tripped
    assert run_native(model, inputs, optimisation=0).tripped


def test_the_guard_sees_a_variance_that_overflows():
    inputs = {"x": normal(1, 2, 9) * np.float32(1e20)}
    run = run_native(model_of(LAYER_NORM, inputs, constants(9)), inputs)
    assert run.tripped
    assert np.isfinite(run.outputs[0]).all()


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
def test_softmax_axes(op_type, lanes):
    inputs = {"x": normal(3, 70, 37) * 20}
    for axis, opset in [(-1, 13), (1, 13), (0, 13), (1, 11)]:
        check_native(model_of(f"y = {op_type}<axis={axis}>(x)", inputs, opset=opset), inputs, lanes)


@pytest.mark.parametrize("axis", [0, 1])
def test_log_softmax_keeps_a_tiny_result(axis):
    inputs = {"x": np.array([[0, -30], [-30, 0]], np.float32)}
    run = run_native(model_of(f"y = LogSoftmax<axis={axis}>(x)", inputs), inputs)
    np.testing.assert_allclose(run.outputs[0].diagonal(), -np.exp(-30), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("bad", "trips"), [(-np.inf, False), (np.inf, True), (np.nan, True)])
def test_softmax_accepts_only_minus_infinity(axis, bad, trips):
    inputs = {"x": normal(3, 11)}
    inputs["x"][2, 10] = bad
    run = run_native(model_of(f"y = Softmax<axis={axis}>(x)", inputs), inputs)
    assert run.tripped == trips
    assert np.isnan(run.outputs[0]).any() == trips
