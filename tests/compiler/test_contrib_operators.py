"""ONNX Runtime's own operators, and the integer ones that a pass spells out."""

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from gerund.compiler import compile_model
from gerund.compiler.contrib import EXPANSIONS
from gerund.compiler.contrib.attributes import KNOWN_ATTRIBUTES
from tests.compiler.contrib_calls import (
    F,
    assert_like_onnxruntime,
    call,
    named,
    quantized,
    scales,
    signed,
    steps,
)
from tests.compiler.support import refusal, run, types
from tests.lower.lowering import check_native, task_types
from tests.runtime.support import floats, run_onnxruntime

X, SKIP, GAIN, BIAS = floats(2, 3, 8), floats(2, 3, 8)[::-1], scales(8), floats(8)
IMAGE, OUT = quantized(2, 4, 6, 6), (F(0.053), np.uint8(101))
WIDE_OUT, SUMMED = (F(0.71), np.uint8(130)), ("y", "", "", "total")
WEIGHTS = signed(8, 5, scale=scales(5))
FILTERS, CONV = signed(6, 2, 3, 3, scale=scales(6)), {"group": 2, "pads": [1, 0, 1, 2]}
STATEFUL, GATES = ("y", "state"), (-scales(2, 3, 2) * 20, scales(2, 3, 2) * 10)
TO_FLOAT = onnx.helper.make_node("Cast", ["y"], ["z"], to=onnx.TensorProto.FLOAT)

CALLS = [
    call("Gelu", X),
    call("BiasGelu", X, BIAS),
    call("FastGelu", X, BIAS),
    call("QuickGelu", X),
    call("QuickGelu", X, alpha=1.0),
    call("FusedMatMul", X, SKIP, transB=1, alpha=0.5),
    call("FusedMatMul", X, floats(3, 2, 4), transBatchA=1, transA=1),
    call("FusedMatMul", floats(3, 2, 8), floats(5, 2, 8), transBatchA=1, transBatchB=1, transB=1),
    call("FusedGemm", X[0], X[1], transB=1, activation="LeakyRelu", activation_alpha=0.3),
    call("FusedGemm", X[0], X[1].T, activation="Selu", activation_alpha=2.0, activation_gamma=3.0),
    call("FusedGemm", X[0], X[1].T, floats(3), activation="Elu", activation_alpha=0.5, beta=2.0),
    call("FusedGemm", X[0], X[1].T, activation="Softsign"),
    call("FusedGemm", X[0], X[1].T, activation="ThresholdedRelu", activation_alpha=0.5),
    call("FusedConv", X, floats(4, 3, 2), activation="HardSigmoid", activation_params=[0.3, 0.4]),
    call("FusedConv", X, floats(4, 3, 2), activation="Clip", activation_params=[0.0, 1.0]),
    call("FusedConv", X, floats(3, 3, 1), floats(3), SKIP, activation="Relu"),
    call("SimplifiedLayerNormalization", X, GAIN, domain="", epsilon=0.1),
    call("SkipLayerNormalization", X, SKIP, GAIN, BIAS, -BIAS, outputs=SUMMED, epsilon=0.1),
    call("SkipLayerNormalization", X, SKIP, GAIN),
    call("SkipSimplifiedLayerNormalization", X, SKIP, GAIN, BIAS, outputs=SUMMED),
    call("DynamicQuantizeMatMul", X, *WEIGHTS, floats(5)),
    call("MatMulIntegerToFloat", steps(3, 8), WEIGHTS[0], F(0.1), WEIGHTS[1], np.uint8(7)),
    call("QuantizeLinear", X, *OUT),
    call("DequantizeLinear", *IMAGE),
    call("QGemm", *quantized(3, 8), *WEIGHTS, np.arange(5, dtype=np.int32) * 999, *WIDE_OUT),
    call("QGemm", *quantized(8, 3), *signed(5, 8, scale=scales(5)), transA=1, transB=1, alpha=0.5),
    call("QLinearAdd", *IMAGE, *quantized(4, 1, 1, scale=0.017), *OUT),
    call("QLinearMul", *IMAGE, *quantized(4, 1, 1, scale=0.017), *OUT),
    call("QLinearSigmoid", *IMAGE, F(1 / 256), None),
    call("QLinearLeakyRelu", *IMAGE, *OUT, alpha=0.2),
    call("QLinearGlobalAveragePool", *IMAGE, *OUT, channels_last=0),
    call("QLinearAveragePool", *IMAGE, *OUT, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    call("QLinearConcat", *OUT, *IMAGE, *quantized(2, 1, 6, 6, scale=0.02), axis=1),
    call("QLinearWhere", floats(6) > 0, *IMAGE, *quantized(6, 6, scale=0.02), *OUT),
    call("QLinearSoftmax", *IMAGE, F(1 / 255), np.uint8(0), axis=1, opset=13),
    call("QLinearSoftmax", *IMAGE, F(1 / 256), np.uint8(0), axis=2, opset=11),
    call("QLinearGlobalAveragePool", *IMAGE, *OUT, channels_last=1),
    call("QLinearAveragePool", *IMAGE, *OUT, kernel_shape=[2, 3], channels_last=1),
    call("QLinearConv", *quantized(2, 6, 5, 4), *FILTERS, *WIDE_OUT, channels_last=1, **CONV),
    call("NhwcMaxPool", IMAGE[0], kernel_shape=[2, 3], strides=[1, 2], ceil_mode=1),
    call("MatMulBnb4", X, steps(256), scales(32), K=8, N=64, block_size=16, quant_type=0),
    call("MatMulBnb4", X, steps(256), scales(8), K=8, N=64, block_size=64, quant_type=1),
    call("MatMulBnb4", floats(2, 7), steps(18), scales(3), K=7, N=5, block_size=16, quant_type=1),
    call("TransposeMatMul", X, SKIP, transA=1),
    call("ScaledSiLU", X, alpha=0.5),
    call("ScaledSiLU", X, np.float16(3), alpha=0.5),
    call("GatedAdd", X, SKIP, floats(2, 3, 1)),
    call("SkipLayerNormalization", X, SKIP[0], GAIN),
    call("SimplifiedLayerNormalization", X, SKIP[0], domain="", axis=1),
    call("CausalConvWithState", X, floats(3, 1, 4), outputs=STATEFUL),
    call(
        *("CausalConvWithState", X, floats(3, 1, 3), floats(3), floats(2, 3, 4)),
        **{"outputs": STATEFUL, "activation": "silu", "dilation": 2},
    ),
    call(
        *("LinearAttention", X, SKIP / 3, floats(2, 3, 6), floats(2, 2, 4, 3), *GATES),
        **{"outputs": STATEFUL, "q_num_heads": 2, "kv_num_heads": 2},
    ),
    call(
        *("LinearAttention", X, floats(2, 3, 4), floats(2, 3, 6)),
        **{"outputs": STATEFUL, "q_num_heads": 2, "kv_num_heads": 1, "update_rule": "linear"},
    ),
    call("LinearAttentionGate", X, BIAS, -GAIN, SKIP, outputs=("y", "beta")),
    call("GatedRMSNorm", X, floats(4), SKIP),
    call("GatedRMSNorm", X, GAIN, SKIP, activation="sigmoid", epsilon=0.5),
    call("ExpandDims", X, np.int32(-2)),
    call("GatherND", X, np.array([[1, 2], [0, 1]], np.int32)),
    call("GridSample", floats(1, 2, 4, 4), floats(1, 3, 3, 2), padding_mode="border"),
    call("Range", F(1), F(5)),
    call("Range", np.array([9], F), np.array([2], F), np.array([-1.5], F)),
    call("Trilu", X, np.int64(1), upper=0),
]
# ONNX dropped these after opset 9.
DROPPED = [
    call(op_type, *inputs, domain="", version=9, **attrs)
    for op_type, inputs, attrs in (
        ("Affine", [X], {"alpha": 2.0, "beta": 0.5}),
        ("Crop", [floats(1, 2, 6, 7)], {"border": [1, 2, 3, 0]}),
        ("Crop", [floats(1, 2, 6, 7)], {"border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", [X, np.array([1]), np.array([-2]), np.array([2])], {}),
        ("ImageScaler", [floats(1, 2, 3, 3)], {"scale": 0.5, "bias": [1.0, 2.0]}),
        ("ParametricSoftplus", [X], {"alpha": 2.0, "beta": 0.5}),
        ("Scale", [X], {"scale": 3.0}),
        ("ScaledTanh", [X], {"alpha": 2.0, "beta": 0.5}),
    )
]
SPELLED_OUT = [
    call("QLinearMatMul", *quantized(2, 3, 8), *WEIGHTS, *WIDE_OUT, domain=""),
    call(
        "QLinearConv",
        *IMAGE,
        *FILTERS,
        *WIDE_OUT,
        np.arange(6, dtype=np.int32) * 999,
        domain="",
        **CONV,
    ),
    call(
        "ConvInteger",
        IMAGE[0],
        steps(6, 2, 3, 3),
        IMAGE[2],
        np.uint8(9),
        domain="",
        then=TO_FLOAT,
        **CONV,
    ),
]


@pytest.mark.parametrize(("model", "inputs"), named(CALLS + DROPPED))
def test_an_expansion_gives_onnxruntimes_answer(model, inputs):
    assert_like_onnxruntime(model, inputs, "emulator")


@pytest.mark.parametrize(("model", "inputs"), named(SPELLED_OUT))
def test_integer_operators_become_those_with_kernels(model, inputs):
    assert model.graph.node[0].op_type not in types(compile_model(model).graph)
    assert_like_onnxruntime(model, inputs, "cpu")


def test_bytes_are_pooled_as_a_quantised_layer():
    signed_image = steps(2, 4, 6, 6, dtype=np.int8) - 64
    model, inputs = call("MaxPool", signed_image, domain="", kernel_shape=[3, 3], pads=[1] * 4)
    assert types(compile_model(model).graph) == ["DequantizeLinear", "MaxPool", "QuantizeLinear"]
    np.testing.assert_array_equal(
        run(model, inputs, "cpu")["y"], run_onnxruntime(model, inputs)["y"]
    )


def test_integer_sums_that_stay_integers_stay_exact():
    model, inputs = call("ConvInteger", steps(1, 2000, 1), steps(3, 2000, 1), domain="")
    np.testing.assert_array_equal(run(model, inputs)["y"], run_onnxruntime(model, inputs)["y"])


def test_the_known_attributes_are_those_of_onnxruntimes_definitions():
    defined = {
        schema.name: set(schema.attributes)
        for schema in get_all_operator_schema()
        if (schema.domain, schema.name) in EXPANSIONS and schema.attributes
    }
    assert defined == KNOWN_ATTRIBUTES


def dynamic_lstm(x, **attrs):
    directions = 1 + (attrs.get("direction") == "bidirectional")
    (w, w_scale, w_zero), (r, r_scale, r_zero) = (
        signed(directions, 8, 16, scale=scales(directions, 16)),
        signed(directions, 4, 16, scale=scales(directions)),
    )
    rest = floats(directions, 32), *[None] * 4, w_scale, w_zero, r_scale, r_zero
    outputs = "y", "hidden", "cell"
    return call("DynamicQuantizeLSTM", x, w, r, *rest, outputs=outputs, hidden_size=4, **attrs)


def test_a_dynamic_lstm_gives_onnxruntimes_first_step():
    assert_like_onnxruntime(*dynamic_lstm(X[:1], direction="bidirectional"), "emulator")


def test_a_dynamic_lstm_reaches_the_native_kernel():
    model, inputs = dynamic_lstm(X[:1], direction="bidirectional")
    assert "LSTM" in task_types(check_native(model, inputs))


def test_a_dynamic_lstm_then_differs_by_less_than_a_step_of_the_hidden_state():
    model, inputs = dynamic_lstm(floats(6, 3, 8))
    found, wanted = run(model, inputs)["y"], run_onnxruntime(model, inputs)["y"]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2 / 255)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (call("SkipLayerNormalization", X, X, GAIN, outputs=("y", "mean")), "output 1 is not"),
        (
            call("QuickGelu", X, beta=2.0),
            "unsupported: QuickGelu 'QuickGelu': the attribute 'beta'",
        ),
        (
            call("QLinearAveragePool", *IMAGE, *OUT, ceil_mode=1, count_include_pad=1),
            "ceil_mode with count_include_pad is not supported",
        ),
        (call("GatedAdd", X, X, X, floats(8, 1)), "gate_weight is not supported"),
        (call("FusedConv", X, floats(4, 3, 2), activation="Exp"), "activation 'Exp' is not"),
        (call("FusedMatMul", X), "'FusedMatMul' is malformed: its 1 inputs do not fit"),
        (call("SparseAttention", X), "operator: com.microsoft.SparseAttention"),
    ],
    ids=lambda _: "",
)
def test_what_an_expansion_does_not_cover_is_refused(case, message):
    assert message in refusal(compile_model, case[0])
