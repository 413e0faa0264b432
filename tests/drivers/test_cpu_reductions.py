import numpy as np
import pytest

from gerund.drivers.cpu.kernels import reduction
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.nodes import assert_like_numpy, integers, make_node, run_operator, sample

AXES = [(0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)]


@pytest.mark.parametrize("op_type", sorted(reduction.OP_TYPES))
def test_every_reduction_over_every_axis(op_type):
    x = 1 + sample((3, 35, 41)) / 100
    for axes in AXES:
        assert_like_numpy(op_type, x, integers(*axes), keepdims=len(axes) % 2, tolerance=1e-5)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_sums_at_every_width(lanes, dtype):
    x = sample((7, 67, 131), dtype)
    for axes in AXES:
        found = run_operator("ReduceSum", x, integers(*axes), keepdims=0, lanes=lanes)
        np.testing.assert_allclose(found, x.astype(np.float64).sum(axes), 1e-7)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_extremes_of_other_types(dtype):
    x = sample((3, 37), dtype)
    assert_like_numpy("ReduceMax", x, integers(1))
    assert_like_numpy("ReduceMin", x, integers(0))


@pytest.mark.parametrize("layout", [None, (0, 2, 3, 1)])
@pytest.mark.parametrize("axes", [(1,), (2, 3), (3,), (0, 2)])
def test_channels_last(axes, layout):
    x, where = sample((2, 35, 5, 19)), {"layouts": [(0, 2, 3, 1)], "layout": layout}
    assert_like_numpy("ReduceMean", x, integers(*axes), tolerance=1e-6, **where)


def test_a_long_sum_does_not_drift():
    x = np.full(2_000_000, 0.1, np.float32)
    assert run_operator("ReduceMean", x) == np.float32(0.1)


@pytest.mark.parametrize("op_type", ["ReduceMax", "ArgMax"])
def test_the_guard_sees_what_an_extreme_hides(op_type):
    x = sample((50,))
    assert not run_node(make_node(op_type, [x]), [x])[1]
    x[49] = -np.inf
    assert run_node(make_node(op_type, [x]), [x])[1]


def test_a_nan_wins_an_extreme():
    x = sample((3, 50))
    x[0, 0] = x[1, 20] = x[1, 49] = np.nan
    assert_like_numpy("ReduceMax", x, integers(1))
    assert_like_numpy("ArgMin", x, axis=1)
    assert_like_numpy("ArgMax", x, axis=1, select_last_index=1)


@pytest.mark.parametrize("last", [0, 1])
def test_ties_between_extremes(last):
    x = sample((4, 30, 5), "int32") % 3
    for axis in range(3):
        assert_like_numpy("ArgMax", x, axis=axis, select_last_index=last, keepdims=0)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_running_sums(exclusive, reverse):
    for axis in (0, 1, -1):
        arrays = sample((40, 30, 5)), np.array(axis)
        assert_like_numpy("CumSum", *arrays, exclusive=exclusive, reverse=reverse)
