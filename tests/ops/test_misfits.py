"""Operands that do not fit are refused before a kernel sees them, with the node's name."""

import numpy as np
import pytest

from gerund import backend
from gerund.errors import GerundError
from gerund.graph import Node, Value
from gerund.ops import Operand, infer_node, output_shapes
from tests.ops.single_nodes import call, f32, floats, i64, integers

CUBE, IMAGE, FILTERS = floats(2, 3, 4), floats(1, 4, 5, 5), floats(6, 4, 3, 3)
BYTES = integers(3, 4, dtype=np.uint8)

MISFIT_SHAPES = [
    (call("Add", 14, CUBE, floats(3)), "do not broadcast"),
    (call("PRelu", 16, floats(4), CUBE), "the slope"),
    (call("Clip", 13, CUBE, floats(2)), "not a single number"),
    (call("MatMul", 13, CUBE, floats(3, 4)), "inner sizes differ"),
    (call("MatMul", 13, CUBE, floats(3, 4, 1)), "do not broadcast"),
    (call("MatMul", 13, CUBE, floats()), "scalar"),
    (call("Gemm", 13, CUBE, floats(4, 2)), "needs rank 2"),
    (call("Gemm", 13, floats(2, 3), floats(3, 4), floats(3)), "C [3] does not broadcast"),
    (call("MatMulInteger", 10, BYTES, BYTES.T, BYTES[0]), "A's zero point is [4], not [3]"),
    (call("DequantizeLinear", 13, BYTES, floats(3)), "the scale is [3], not [4]"),
    (call("Reshape", 14, CUBE, i64(5, -1)), "cannot reshape [2, 3, 4] to [5, -1]"),
    (call("Reshape", 14, CUBE, i64(-1, -1)), "negative size"),
    (call("Reshape", 14, CUBE, i64(-2, -12)), "negative size"),
    (call("Reshape", 14, CUBE, i64(2, 3, 4, 0)), "no axis 3"),
    (call("Squeeze", 13, CUBE, i64(0)), "not of size 1"),
    (call("Unsqueeze", 13, CUBE, i64(1, -4)), "name an axis twice"),
    (call("Transpose", 13, CUBE, perm=[0, 0, 1]), "no permutation"),
    (call("Concat", 13, CUBE, floats(2, 3), axis=0), "differ in rank"),
    (call("Concat", 13, CUBE, floats(2, 3, 5), axis=0), "axis 2 differ: 4 and 5"),
    (call("Split", 13, CUBE, i64(1, 2), outputs=2), "cannot split a size of 2"),
    (call("Split", 13, CUBE, i64(3, -1), outputs=2), "negative size"),
    (call("Split", 13, CUBE, outputs=2, axis=1), "does not divide"),
    (call("Slice", 13, CUBE, i64(0), i64(1), i64(0), i64(0)), "a step is 0"),
    (call("Slice", 13, CUBE, i64(0), i64(1, 2)), "differ in length"),
    (call("Expand", 13, floats(1), i64(-2)), "negative size"),
    (call("Tile", 13, CUBE, i64(2)), "repeats has 1 entries"),
    (call("ConstantOfShape", 9, i64(2, -1)), "negative size"),
    (call("Range", 11, *i64(0, 5, 0)), "delta is 0"),
    (call("Pad", 13, CUBE, i64(1, 1)), "2 entries for 3 axes"),
    (call("Pad", 13, floats(2), i64(-2, -1)), "negative size"),
    (call("Pad", 13, floats(0), i64(1, 1), mode="edge"), "empty axis"),
    (call("Gather", 13, CUBE, i64(0), axis=3), "axis 3 is out of range for rank 3"),
    (call("GatherElements", 13, floats(2, 2), i64(0, 0, 0)[None]), "reach past"),
    (call("ScatterND", 13, CUBE, i64(0)[None], floats(3, 4)), "updates is [3, 4], not [1, 3, 4]"),
    (call("ReduceSum", 13, CUBE, i64(-4)), "out of range"),
    (call("ArgMax", 13, floats(0, 2)), "is empty"),
    (call("TopK", 11, CUBE, i64(5), outputs=2), "k is 5"),
    (call("Softmax", 13, CUBE, axis=3), "out of range"),
    (call("LayerNormalization", 17, CUBE, floats(3)), "the scale"),
    (call("LayerNormalization", 17, CUBE, floats(4), floats(5)), "the bias"),
    (call("BatchNormalization", 15, CUBE, *floats(3, 3), floats(4)), "the variance"),
    (call("InstanceNormalization", 9, CUBE, floats(3), floats(2)), "the bias"),
    (call("GroupNormalization", 21, CUBE, *floats(2, 3), num_groups=2), "does not divide"),
    (call("Conv", 11, IMAGE, FILTERS, group=2), "channels"),
    (call("Conv", 11, IMAGE, floats(6, 1, 3, 3), group=4), "filter count of 6"),
    (call("Conv", 11, IMAGE, FILTERS, group=0), "group is 0"),
    (call("Conv", 11, IMAGE, FILTERS, floats(4)), "the bias is [4], not [6]"),
    (call("Conv", 11, IMAGE, FILTERS[0]), "needs rank 4"),
    (call("Conv", 11, IMAGE, FILTERS, kernel_shape=[2, 2]), "kernel_shape"),
    (call("Conv", 11, IMAGE, FILTERS, strides=[0, 1]), "strides"),
    (call("Conv", 11, IMAGE, FILTERS, pads=[-1, 0, 0, 0]), "pads"),
    (call("Conv", 11, IMAGE, FILTERS, dilations=[4, 1]), "a window of 9"),
    (call("Conv", 11, IMAGE, FILTERS, auto_pad="SAME"), "auto_pad is 'SAME'"),
    (call("ConvTranspose", 11, IMAGE, FILTERS), "channels"),
    (call("ConvTranspose", 11, IMAGE, FILTERS[:4], pads=[9] * 4), "negative size"),
    (call("MaxPool", 12, IMAGE, kernel_shape=[2]), "2 spatial axes"),
    (call("AveragePool", 11, IMAGE, kernel_shape=[0, 1]), "the kernel"),
    (call("Resize", 13, IMAGE, None, f32(2, 2)), "scales or sizes has 2 entries for 4 axes"),
    (call("Resize", 13, IMAGE, None, f32(1, 1, 0, 1)), "not a positive number"),
    (call("Resize", 13, floats(0), None, None, i64(2)), "cannot grow"),
    (call("Einsum", 12, CUBE, CUBE, equation="abc,acb"), "do not fit 'abc,acb'"),
    (call("RNN", 14, CUBE, floats(1, 2, 5), floats(1, 2, 2)), "W is [1, 2, 5], not [1, 2, 4]"),
    (call("Attention", 23, IMAGE, IMAGE[:, :3], IMAGE[:, :3]), "head count"),
]

MISFIT_TYPES = [
    (call("Add", 14, CUBE, i64(1)), "input 0 is float32 but input 1 is int64"),
    (call("Where", 16, CUBE, CUBE, CUBE), "input 0 cannot be float32"),
    (call("Gather", 13, CUBE, f32(0)), "input 1 cannot be float32"),
    (call("Sqrt", 13, i64(4)), "input 0 cannot be int64"),
    (call("Conv", 11, IMAGE, FILTERS.astype(np.float16)), "input 1 is float16"),
    (call("MatMulInteger", 10, BYTES, BYTES.T, np.int8(0)), "input 2 is int8"),
    (call("Concat", 13, CUBE, CUBE.astype(np.float64), axis=0), "input 1 is float64"),
]

FAULTS = [
    (call("Gather", 13, CUBE, i64(1, 2)), "index 2 is outside the range [-2, 1]"),
    (call("GatherND", 13, CUBE, i64(0, -4)), "index -4 is outside the range [-3, 2]"),
    (call("ScatterElements", 13, floats(3), i64(3), f32(0)), "index 3 is outside"),
    (call("Div", 14, i64(1), i64(0)), "division by zero"),
]


def as_node(single):
    inputs = [None if x is None else Value("x", constant=x) for x in single.inputs]
    outputs = [Value("y") for _ in range(single.outputs)]
    return Node(single.op_type, "it", inputs, outputs, single.attrs, opset=single.opset)


def assert_explains(refusal, single, message):
    assert f"{single.op_type} 'it'" in refusal.value.message
    assert message in refusal.value.message


@pytest.mark.parametrize(("single", "message"), MISFIT_SHAPES, ids=str)
def test_the_shape_rule_refuses(single, message):
    operands = [None if x is None else Operand(x.shape, x) for x in single.inputs]
    with pytest.raises(GerundError) as refusal:
        output_shapes(as_node(single), operands)
    assert_explains(refusal, single, message)
    assert refusal.value.code == "invalid_argument"


@pytest.mark.parametrize(("single", "message"), MISFIT_TYPES, ids=str)
def test_the_type_rule_refuses(single, message):
    with pytest.raises(GerundError) as refusal:
        infer_node(as_node(single))
    assert_explains(refusal, single, message)
    assert refusal.value.code == "invalid_model"


@pytest.mark.parametrize(("single", "message"), FAULTS, ids=str)
def test_a_run_fails_rather_than_guess(single, message):
    with pytest.raises(GerundError) as refusal:
        backend.run_model(single.model(), single.feeds, "emulator")
    assert_explains(refusal, single, message)
