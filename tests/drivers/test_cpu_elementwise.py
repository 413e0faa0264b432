import numpy as np
import pytest

from gerund.drivers.contract import TaskFault
from gerund.graph.dtypes import ONNX_NUMBERS
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.nodes import assert_like_numpy, make_node, run_operator, sample

EDGES = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.5, 1.5, 2.5, 1, -1, 30, -30, 0.01])
UNARY = (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Celu", "Cosh", "Floor",
    "HardSigmoid", "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Mish", "Neg", "Reciprocal", "Relu",
    "Round", "Selu", "Sign", "Sinh", "Softsign", "Sqrt", "Swish", "Tan", "ThresholdedRelu",
)  # fmt: skip
BINARY = ("Add", "Div", "Equal", "Greater", "LessOrEqual", "Max", "Min", "Mul", "PRelu", "Sub")
CHANNELS_LAST = (0, 2, 3, 1)


@pytest.mark.parametrize("op_type", UNARY)
def test_unary_operators_at_the_edges(op_type):
    assert_like_numpy(op_type, EDGES, tolerance=1e-6)


@pytest.mark.parametrize("op_type", [*BINARY, "Pow"])
def test_binary_operators_at_the_edges(op_type):
    assert_like_numpy(op_type, *np.meshgrid(EDGES, EDGES), tolerance=1e-6)


@pytest.mark.parametrize("op_type", ["Erf", "Exp", "Gelu", "Sigmoid", "Softplus", "Cos"])
def test_float64_keeps_its_precision(op_type):
    assert_like_numpy(op_type, sample((21,), "float64"), tolerance=1e-14)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_broadcasting(lanes):
    for a, b in [
        ((), ()),
        ((7,), ()),
        ((3, 1, 37), (5, 1)),
        ((2, 1, 3, 1, 5), (4, 1, 2, 1)),
        ((1, 203), (301, 1)),
        ((40_001,), (40_001,)),
        ((5, 7001, 3), (3,)),
    ]:
        x, y = sample(a), sample(b, seed=1)
        np.testing.assert_array_equal(run_operator("Sub", x, y, lanes=lanes), x - y)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_operands_in_other_layouts(lanes):
    x = sample((2, 19, 20, 31))
    for other, layouts, layout in [
        (x.shape, (CHANNELS_LAST, None), CHANNELS_LAST),
        (x.shape, (CHANNELS_LAST, None), None),
        ((19, 1, 1), (CHANNELS_LAST, None), CHANNELS_LAST),
        ((19, 1, 31), (CHANNELS_LAST, None), CHANNELS_LAST),
        ((20, 31), (CHANNELS_LAST, None), CHANNELS_LAST),
    ]:
        y = sample(other, seed=1)
        found = run_operator("Sub", x, y, layouts=layouts, layout=layout, lanes=lanes)
        np.testing.assert_array_equal(found, x - y)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_integer_division_truncates_and_never_traps(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = np.array([low, high, -7, 7, -1, 1, 2, -2]).astype(dtype)
    a, b = np.meshgrid(numbers, numbers[numbers != 0])
    assert_like_numpy("Div", a, b)
    assert_like_numpy("Mod", a, b)
    assert_like_numpy("Mod", a, b, fmod=1)
    with pytest.raises(TaskFault, match="Div 'n': integer division by zero"):
        run_node(make_node("Div", [a, b]), [a, b * 0], shapes=[a.shape])


@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_shifts_past_the_width_give_zero(direction):
    x, count = np.meshgrid(np.uint8([1, 129, 255]), np.uint8([0, 1, 7, 8, 200]))
    assert_like_numpy("BitShift", x, count, direction=direction)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("float32", "int8"), ("float32", "bool"), ("float16", "int64"), ("bool", "float16"),
        ("int64", "float32"), ("int32", "uint8"), ("uint8", "int64"), ("float64", "float16"),
    ],
)  # fmt: skip
def test_casts(source, target):
    assert_like_numpy("Cast", sample((43,), source), to=ONNX_NUMBERS[np.dtype(target)])


def test_float64_is_rounded_to_float16_only_once():
    just_past_a_tie = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 3 * 2.0**-11 - 2.0**-40, 1e300])
    found = run_operator("Cast", just_past_a_tie, to=10)
    assert found.tolist() == [1 + 2.0**-10, 1 + 2.0**-10, np.inf]


def test_where_with_a_broadcast_condition():
    assert_like_numpy("Where", sample((5, 1), "bool"), sample((5, 13)), sample((13,)))


def trips(op_type, *arrays, masked=False, guard=True, **options):
    node = make_node(op_type, arrays, masked=masked, **options)
    return run_node(node, arrays, guard=guard)[1]


@pytest.mark.parametrize("position", [0, 20_000, 40_002])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_the_guard_sees_what_is_stored_and_what_is_absorbed(position, bad):
    x = sample((40_003,))
    assert not trips("Neg", x)
    x[position] = bad
    assert trips("Neg", x)
    assert trips("Tanh", x)
    assert not trips("Tanh", x, guard=False)


def test_the_guard_ignores_the_lanes_past_the_end():
    assert not trips("Reciprocal", np.ones(3, np.float32))


def test_the_guard_sees_rounding_to_float16():
    x = np.float16([300, 1])
    assert trips("Mul", x, x)
    assert not trips("Add", x, x)


def test_only_minus_infinity_passes_where_a_value_is_masked():
    x = sample((3,))
    assert not trips("Add", x, np.float32([0, -np.inf, 0]), masked=True)
    assert trips("Add", x, np.float32([0, np.inf, 0]), masked=True)
    assert trips("Add", x, np.float32([0, np.nan, 0]), masked=True)
