import numpy as np
import pytest

from gerund.compiler import compile_model
from gerund.runtime.api import LoadOptions
from gerund.runtime.model import LoadedModel
from tests.lower.lowering import (
    assert_close,
    check_native,
    emulated,
    lowered,
    model_of,
    normal,
    reference,
    task_types,
)

X = {"x": normal(2, 6, 5, 7)}
CONSTANTS = {
    "w": normal(6, 6, 3, 3),
    "scale": normal(6, seed=1),
    "other": normal(6, seed=2),
    "shift": normal(6, seed=3),
    "mean": normal(6, seed=4),
    "variance": abs(normal(6, seed=5)) + 0.1,
}
CONV = "c = Conv<pads=[1,1,1,1]>(x, w)"


def fused_types(body, constants=None, inputs=X, **options):
    """The tasks that compute, once the results have been checked against ONNX Runtime."""
    model = model_of(body, inputs, CONSTANTS | (constants or {}), **options)
    return [kind for kind in task_types(check_native(model, inputs)) if kind != "Relayout"]


def test_normalization_residual_and_activation_join_the_convolution():
    body = (
        f"{CONV} n = BatchNormalization(c, scale, shift, mean, variance) s = Add(x, n) y = Relu(s)"
    )
    assert fused_types(body) == ["Conv"]


def test_a_transposed_convolution_folds_normalization_per_output_channel():
    body = """c = ConvTranspose<group=2, strides=[2,2]>(x, up)
              y = BatchNormalization(c, scale, shift, mean, variance)"""
    assert fused_types(body, {"up": normal(6, 3, 2, 2)}) == ["ConvTranspose"]


def test_convolutions_that_share_weights_keep_their_own_normalization():
    body = f"""{CONV} y = BatchNormalization(c, scale, shift, mean, variance)
               d = Conv(x, w) z = BatchNormalization(d, other, shift, mean, variance)"""
    model = model_of(body, X, CONSTANTS, outputs="y z")
    compiled = compile_model(model)
    with LoadedModel(compiled, LoadOptions("cpu")) as loaded:
        assert_close(loaded.run(X).outputs.values(), reference(model, X))
    (weights,) = (value for value in compiled.graph.values() if value.name == "w")
    np.testing.assert_array_equal(weights.constant, CONSTANTS["w"])


def test_a_value_that_is_needed_elsewhere_is_stored():
    body = f"{CONV} n = BatchNormalization(c, scale, shift, mean, variance) y = Relu(n)"
    assert fused_types(body, outputs="y c") == ["Conv", "BatchNormalization"]


@pytest.mark.parametrize("shape", [(3, 6), (2, 6, 9), (2, 6, 5, 7)])
def test_a_lone_normalization_runs_natively(shape):
    body = "n = BatchNormalization<epsilon=0.01>(x, scale, shift, mean, variance) y = Relu(n)"
    assert fused_types(body, inputs={"x": normal(*shape)}) == ["BatchNormalization"]


def test_a_zero_variance_gives_infinities_and_not_nan():
    constants = CONSTANTS | {"variance": np.zeros(6, np.float32)}
    body = f"{CONV} y = BatchNormalization<epsilon=0.0>(c, scale, shift, mean, variance)"
    with LoadedModel(compile_model(model_of(body, X, constants)), LoadOptions("cpu")) as loaded:
        assert np.isinf(loaded.run(X).outputs["y"]).all()


@pytest.mark.parametrize(
    ("pad", "amounts", "conv", "absorbed"),
    [
        ("Pad(x, p)", [0, 0, 2, 0, 0, 0, 1, 3], "<pads=[1,0,0,1]>", True),
        (
            "Pad(x, p, zero)",
            [0, 0, 1, 0, 0, 0, 0, 1],
            '<auto_pad="SAME_UPPER", strides=[2,2]>',
            True,
        ),
        ("Pad(x, p, one)", [0, 0, 1, 1, 0, 0, 1, 1], "", False),
        ('Pad<mode="reflect">(x, p)', [0, 0, 1, 1, 0, 0, 1, 1], "", False),
        ("Pad(x, p)", [0, 0, -1, 1, 0, 0, 1, 1], "", False),
        ("Pad(x, p)", [1, 0, 1, 1, 0, 0, 1, 1], "", False),
    ],
)
def test_only_zeros_around_the_image_become_the_convolutions_padding(pad, amounts, conv, absorbed):
    constants = {"p": np.array(amounts), "zero": 0.0, "one": 1.0}
    found = fused_types(f"z = {pad} y = Conv{conv}(z, w)", constants)
    assert found == (["Conv"] if absorbed else ["Pad", "Conv"])


@pytest.mark.parametrize("shape", [(7,), (2, 6, 1, 1), (2, 1, 5, 7), (1, 6, 5, 7)])
def test_other_broadcasts_stay_outside_the_epilogue(shape):
    inputs = X | {"g": normal(*shape)}
    assert fused_types(f"{CONV} y = Mul(c, g)", inputs=inputs) == ["Conv", "Mul"]


def test_a_residual_made_from_sizes_is_a_task_that_the_convolution_reads():
    body = f"{CONV} s = Shape(x) z = ConstantOfShape<value=float[1]{{2}}>(s) y = Add(c, z)"
    assert fused_types(body, dims={"x": ("n", 6, "h", "w")}) == ["ConstantOfShape", "Conv"]


@pytest.mark.parametrize("shape", [(2, 6, 5, 7), (1, 6, 1, 7)])
def test_a_residual_of_unknown_size_may_turn_out_to_broadcast(shape):
    inputs = X | {"r": normal(*shape)}
    dims = {"x": ("n", 6, "h", "w"), "r": ("a", 6, "b", "c")}
    model = model_of(f"{CONV} y = Add(c, r)", inputs, CONSTANTS, dims=dims)
    with LoadedModel(compile_model(model), LoadOptions("cpu")) as loaded:
        assert_close(loaded.run(inputs).outputs.values(), reference(model, inputs))


def test_without_optimisation_each_operator_is_a_native_task():
    body = f"{CONV} n = BatchNormalization(c, scale, shift, mean, variance) y = Relu(n)"
    graph = check_native(model_of(body, X, CONSTANTS), X, optimisation=0)
    assert task_types(graph) == ["Relayout", "Conv", "BatchNormalization", "Relu", "Relayout"]


def test_the_body_of_a_fusion_computes_the_same():
    body = """z = Pad(x, p) c = Conv(z, w)
              n = BatchNormalization(c, scale, shift, mean, variance) y = Add(n, x)"""
    model = model_of(body, X, CONSTANTS | {"p": np.array([0, 0, 1, 1, 0, 0, 1, 1])})
    graph = lowered(model)
    assert task_types(graph) == ["Conv"]
    assert_close(emulated(graph, X), reference(model, X))
