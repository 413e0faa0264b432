"""Quantised layers go from bytes to bytes, and give exactly what ONNX Runtime's floats do."""

import numpy as np
import onnx
import pytest

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.driver import CpuDriver
from gerund.drivers.cpu.jit import write_tile
from gerund.drivers.cpu.kernels.matmul.integer_dots import byte_dot
from gerund.drivers.cpu.kernels.quantized.direct import MultiplyWindows
from gerund.drivers.cpu.kernels.quantized.panels import filters_per_panel
from gerund.drivers.cpu.machine import Machine
from gerund.lower.integer_forms import IntegerLayer, IntegerPool
from tests.drivers.harness import machine_with
from tests.drivers.quantized_layers import (
    DEQUANTIZE,
    grid,
    layer,
    random_bytes,
    rounded_layer,
    trained_weights,
)
from tests.drivers.test_cpu_targets import TARGETS
from tests.lower.lowering import lowered, model_of, reference, run_native, tasks

PADDED = "pads=[1,1,1,1]"


def conv(attributes=""):
    return f"Conv<{attributes}>(real_x, real_w, real_b)".replace("<>", "")


def integer_nodes(graph):
    return [node for node in tasks(graph) if isinstance(node.form, IntegerLayer | IntegerPool)]


def check(model, inputs, lanes=None):
    """The one task that is not a change of layout."""
    run = run_native(model, inputs, lanes)
    (wanted,) = reference(model, inputs)
    np.testing.assert_array_equal(run.outputs[0], wanted, strict=True)
    (node,) = [node for node in tasks(run.graph) if node.op_type != "Relayout"]
    assert integer_nodes(run.graph) == [node] and not run.tripped
    return node


def kernel_name(node):
    driver = CpuDriver(DriverOptions(threads=1))
    try:
        return driver.prepare([node])[node].name
    finally:
        driver.close()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((2, 3, 17, 19), (21, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
        ((1, 37, 9, 13), (141, 37, 1, 1), ""),
        ((1, 16, 8, 8), (8, 16, 1, 1), "strides=[2,2]"),
        ((1, 5, 4, 4), (8, 5, 1, 1), "strides=[2,2], pads=[2,2,2,2]"),
        ((1, 12, 9, 7), (51, 4, 3, 2), "group=3, dilations=[2,3], pads=[1,4,0,2]"),
        ((1, 4, 6, 5), (8, 1, 3, 3), 'group=4, auto_pad="SAME_UPPER"'),
        ((1, 6, 1, 1), (9, 6, 3, 3), PADDED),
        ((3, 10, 40), (16, 10, 5), "pads=[2,1]"),
        ((2, 43, 9, 12), (43, 1, 3, 3), f"group=43, {PADDED}"),
        ((1, 32, 11, 23), (32, 1, 3, 3), f"group=32, strides=[2,2], {PADDED}"),
        ((1, 40, 7, 9), (40, 1, 5, 5), "group=40, pads=[2,2,2,2], dilations=[1,2]"),
        ((2, 13, 5, 3), (13, 1, 2, 3), "group=13, strides=[1,3], pads=[3,0,1,4]"),
        ((3, 70, 45), (70, 1, 4), "group=70, dilations=[3], pads=[5,2]"),
        ((2, 32, 13, 15), (64, 32, 3, 3), PADDED),
        ((1, 32, 18, 34), (64, 32, 3, 3), "pads=[0,2,1,0]"),
    ],
)
def test_convolutions(image, weights, attributes, dtype):
    check(*rounded_layer(conv(attributes), random_bytes(image, dtype), trained_weights(weights)))


@pytest.mark.parametrize("lanes", [4, 16])
@pytest.mark.parametrize(("weights", "group"), [((64, 32, 3, 3), 1), ((32, 1, 3, 3), 32)])
def test_other_widths(weights, group, lanes):
    x = random_bytes((1, 32, 12, 12), "uint8")
    for strides in ("[1,1]", "[2,1]"):
        call = conv(f"group={group}, strides={strides}, {PADDED}")
        check(*rounded_layer(call, x, trained_weights(weights)), lanes)


@pytest.mark.parametrize("lanes", [8, 16])
@pytest.mark.parametrize("filters", [16, 24, 47, 96, 127])
def test_filters_that_fill_panels_of_each_width(filters, lanes):
    x = random_bytes((1, 20, 5, 7), "uint8")
    check(*rounded_layer(conv(), x, trained_weights((filters, 20, 1, 1))), lanes)


@pytest.mark.parametrize("zero", [128, 3])
@pytest.mark.parametrize("channels", [40, 100])
def test_depthwise_weights_within_int8_and_past_it(channels, zero):
    x = random_bytes((1, channels, 5, 7), "uint8")
    weights = trained_weights((channels, 1, 3, 3)).view(np.uint8) ^ 128
    check(*rounded_layer(conv(f"group={channels}, {PADDED}"), x, weights, zero=zero))


@pytest.mark.parametrize("channels", [3, 43])
def test_depthwise_sums_as_floats(channels):
    x, weights = random_bytes((1, channels, 5, 7), "uint8"), trained_weights((channels, 1, 3, 3))
    check(*layer(conv(f"group={channels}, {PADDED}"), x, weights))


@pytest.mark.parametrize("spread", [12, 24, 32, 300])
def test_no_sum_saturates(spread):
    weights = trained_weights((48, 256, 1, 1), spread)
    # Pairs that can be offset, that cannot, and that hold the one weight with no negative.
    weights[:3, :8, 0, 0] = [[127, 127, 127, 2] * 2, [0, 0, 0, 0, 127, -127, 0, 0], [0] * 8]
    weights[20, 8:12, 0, 0] = [-1, -128, -128, -128]
    # Filters that share a lane, of which only the first may have its pair offset.
    weights[32:48:8, 12:14, 0, 0] = [[127, 127], [127, -127]]
    x = random_bytes((1, 256, 3, 4), "uint8")
    x[..., 0] = 255
    node = check(*layer(conv(), x, weights))
    dot = byte_dot(machine_with(None))
    if dot and dot.may_saturate and spread in (24, 300):
        assert kernel_name(node).endswith("8-bit" if spread == 24 else "16-bit")


@pytest.mark.parametrize(("channels", "is_exact"), [(96, True), (128, False)])
def test_winograd_only_takes_sums_that_it_can_hold(channels, is_exact):
    weights = np.full((64, channels, 3, 3), 127, np.int8)
    weights[::2] = -128
    x = np.full((1, channels, 12, 12), 255, np.uint8)
    node = check(*layer(conv(PADDED), x, weights, **grid("x", 0.25, 254, "uint8")))
    dot = byte_dot(machine_with(None))
    assert ("winograd" in kernel_name(node)) == (is_exact and (not dot or dot.may_saturate))


@pytest.mark.parametrize("zero", [128, 3])
def test_unsigned_weights(zero):
    weights = trained_weights((20, 24, 3, 3)).view(np.uint8) ^ 128
    check(*rounded_layer(conv(PADDED), random_bytes((1, 24, 5, 5), "uint8"), weights, zero=zero))


@pytest.mark.parametrize(
    "activation", ["Relu(sums)", "Clip(sums, low, high)", "Clip(sums, , high)"]
)
def test_activations_narrow_the_range(activation):
    x, weights = random_bytes((1, 8, 5, 5), "int8"), trained_weights((40, 8, 1, 1))
    check(*rounded_layer(conv(), x, weights, activation, low=-3.3, high=6.0))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("weights", [(43, 32, 1, 1), (64, 32, 3, 3)])
def test_a_residual_is_added_to_the_rounded_result(weights, dtype):
    after = """
        q = QuantizeLinear(sums, q_scale, q_zero)
        real_q = DequantizeLinear(q, q_scale, q_zero)
        real_r = DequantizeLinear(r, r_scale, r_zero)
        total = Add(real_r, real_q)
        active = Relu(total)
        y = QuantizeLinear(active, y_scale, y_zero)
    """
    grids = grid("q", 2.0, 131, dtype) | grid("r", 1.0, 60, dtype) | grid("y", 2.0, 9, dtype)
    inputs = {"r": random_bytes((1, weights[0], 12, 12), dtype)}
    x, call = random_bytes((1, 32, 12, 12), dtype), conv('auto_pad="SAME_UPPER"')
    check(*layer(call, x, trained_weights(weights), after=after, inputs=inputs, **grids))


@pytest.mark.parametrize(
    ("call", "rows", "weights", "axis"),
    [
        ("Gemm<transB=1>(real_x, real_w, real_b)", (1, 70), (33, 70), 0),
        ("Gemm(real_x, real_w, real_b)", (123, 9), (9, 200), 1),
        ("MatMul(real_x, real_w)", (2, 7, 64), (64, 16), 1),
        ("MatMul(real_x, real_w)", (64,), (64, 16), 1),
    ],
)
def test_products(call, rows, weights, axis):
    for build in (layer, rounded_layer):
        check(*build(call, random_bytes(rows, "uint8"), trained_weights(weights), axis=axis))


def test_a_float_bias_keeps_its_fraction():
    x, weights = random_bytes((4, 8), "uint8"), trained_weights((8, 5))
    bias = np.float32([2.0**-12, -(2.0**-11), 0.75, 0, 3])
    check(*layer("Gemm(real_x, real_w, bias)", x, weights, axis=1, bias=bias))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "call",
    [
        f"MaxPool<kernel_shape=[3,3], strides=[2,2], {PADDED}>",
        f"AveragePool<kernel_shape=[2,2], {PADDED}>",
        f"AveragePool<kernel_shape=[2,4], count_include_pad=1, {PADDED}>",
        "GlobalAveragePool",
    ],
)
def test_pools(call, dtype):
    body = f"{DEQUANTIZE}\n pooled = {call}(real_x)\n y = QuantizeLinear(pooled, y_scale, y_zero)"
    inputs = {"x": random_bytes((2, 43, 8, 4), dtype)}
    grids = grid("x", 0.25, 101, dtype) | grid("y", 0.5, 30, dtype)
    check(model_of(body, inputs, grids), inputs)


@pytest.mark.parametrize("zeros", [(), (24,)])
def test_qlinear_conv_and_a_pool_of_bytes(zeros):
    body = f"""
        q = QLinearConv<{PADDED}>(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, b)
        y = MaxPool<kernel_shape=[2,2]>(q)
    """
    inputs = {"x": random_bytes((1, 8, 9, 9), "uint8")}
    constants = grid("x", 0.0213, 101, "uint8") | grid("y", 0.0791, 120, "uint8")
    constants |= {
        # Seven bits, or ONNX Runtime's own sums may saturate.
        "w": trained_weights((24, 8, 3, 3)) // 2,
        "w_scale": np.linspace(0.004, 0.009, 24, dtype=np.float32),
        "w_zero": np.zeros(zeros, np.int8),
        "b": np.arange(-12, 12, dtype=np.int32) * 777,
    }
    model = model_of(body, inputs, constants)
    run = run_native(model, inputs)
    np.testing.assert_array_equal(run.outputs[0], reference(model, inputs)[0], strict=True)
    assert len(integer_nodes(run.graph)) == 2


def test_moves_between_quantisers_move_bytes():
    body = f"""
        {DEQUANTIZE}
        real_r = DequantizeLinear(r, r_scale, r_zero)
        joined = Concat<axis=1>(real_x, real_r, real_x)
        q = QuantizeLinear(joined, x_scale, x_zero)
        real_q = DequantizeLinear(q, x_scale, x_zero)
        sizes = Shape(real_q)
        flat = Flatten(real_q)
        y = QuantizeLinear(flat, x_scale, x_zero)
    """
    inputs = {"x": random_bytes((2, 3, 5), "uint8"), "r": random_bytes((2, 4, 5), "int8")}
    grids = grid("x", 0.03, 101, "uint8") | grid("r", 0.07, 130, "int8")
    model = model_of(body, inputs, grids, "y sizes", dims={"x": ("n", 3, 5), "r": ("n", 4, 5)})
    run = run_native(model, inputs)
    for found, wanted in zip(run.outputs, reference(model, inputs), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert [node.output.dtype for node in tasks(run.graph)] == [np.uint8] * 2


def test_layers_share_weights_and_a_dequantised_output():
    x, weights = random_bytes((1, 8, 5, 5), "uint8"), trained_weights((8, 8, 1, 1))
    model, inputs = layer(conv(), x, weights, after=f"y = {conv('strides=[2,2]')}")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("sums", "real_x"))
    run = run_native(model, inputs)
    for found, wanted in zip(run.outputs, reference(model, inputs), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert len(integer_nodes(run.graph)) == 2


@pytest.mark.parametrize("scale", [np.inf, np.nan, 1e38])
def test_scales_that_could_overflow_are_left_to_the_guard(scale):
    x, weights = random_bytes((1, 8, 5, 5), "uint8"), trained_weights((8, 8, 1, 1))
    run = run_native(*layer(conv(), x, weights, x_scale=float(scale)))
    assert run.tripped and not integer_nodes(run.graph)


def test_quantisers_in_float_expressions_share_their_code():
    body = f"{DEQUANTIZE}\n s = Sigmoid(real_x)\n y = QuantizeLinear(s, y_scale, y_zero)"
    inputs, forms = {"x": random_bytes((3, 5), "uint8")}, set()
    for scale, zero in ((0.03, 7), (0.11, 200)):
        grids = grid("x", scale, zero, "uint8") | grid("y", scale / 9, zero // 2, "uint8")
        (node,) = tasks(lowered(model_of(body, inputs, grids)))
        forms.add(node.form)
    assert len(forms) == 1


AVX2 = ("avx", "avx2", "f16c", "fma", "sse2", "ssse3")
ALDER_LAKE = Machine("x86_64-unknown-linux-gnu", "alderlake", (*AVX2, "avxvnni"), 8, 16)


@pytest.mark.parametrize(
    ("machine", "instruction", "register"),
    [
        (TARGETS["avx512"][0], "vpdpbusd", "%zmm"),
        (ALDER_LAKE, "vpdpbusd", "%ymm"),
        (TARGETS["arm64"][0], "sdot", ".4s"),
    ],
)
def test_dot_instructions_are_used_where_there_are_any(machine, instruction, register):
    dot = byte_dot(machine)
    spec = MultiplyWindows(dot, np.dtype(np.uint8), rounds=True, width=filters_per_panel(machine))
    source = write_tile(spec, machine, guard=True)
    assembly = Backend(machine).assembly(source)
    dots = [line for line in assembly.splitlines() if instruction in line]
    assert len(dots) >= dot.tallest * machine.registers // 8
    assert all(register in line for line in dots)
    assert "pmaddubsw" not in assembly
