import numpy as np
import pytest

from gerund.lower.layout import channels_last
from tests.drivers.harness import WIDTHS, run_node
from tests.drivers.spatial_support import make_model, only_node, run_natively
from tests.runtime.support import floats, run_onnxruntime


def check(body, x, constants=(), lanes=None, opset=19):
    model = make_model(body, {"x": x}, constants, opset)
    found, tripped = run_natively(model, {"x": x}, lanes)
    wanted = run_onnxruntime(model, {"x": x})["y"]
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=2e-6, strict=True)
    assert not tripped


WINDOWS = [
    ((2, 77, 13, 12), "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]"),
    ((1, 3, 8, 9), "kernel_shape=[3,2], strides=[2,2], ceil_mode=1, pads=[0,1,1,0]"),
    ((1, 16, 7, 7), "kernel_shape=[7,7]"),
    ((1, 1, 9, 30), "kernel_shape=[2,3], dilations=[3,2], pads=[1,2,0,1]"),
    ((1, 9, 6, 5), 'kernel_shape=[4,4], auto_pad="SAME_UPPER"'),
]
POOLS = ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("pool", POOLS)
def test_pools_match_onnxruntime(pool, lanes):
    for shape, attributes in WINDOWS:
        # All negative, so padding that counted as zero would win a maximum.
        check(f"y = {pool}{attributes}>(x)", -abs(floats(*shape)), lanes=lanes)


def test_pools_of_other_ranks():
    check("y = MaxPool<kernel_shape=[4], strides=[3], pads=[2,1]>(x)", floats(2, 10, 31))
    check("y = AveragePool<kernel_shape=[2,3,2], pads=[1,1,0,0,1,1]>(x)", floats(1, 9, 4, 5, 6))


@pytest.mark.parametrize("position", [(0, 0), (1, 1), (2, 2)])
def test_max_pool_keeps_nan_wherever_it_lies(position):
    x = floats(1, 9, 3, 3)
    x[0, 8][position] = np.nan
    y, tripped = run_natively(make_model("y = MaxPool<kernel_shape=[3,3]>(x)", {"x": x}), {"x": x})
    np.testing.assert_array_equal(y, x.max((2, 3), keepdims=True))
    assert tripped


def test_the_guard_sees_an_infinity_that_max_pool_hides():
    x = floats(1, 9, 3, 3)
    x[0, 8, 1, 1] = -np.inf
    y, tripped = run_natively(make_model("y = MaxPool<kernel_shape=[3,3]>(x)", {"x": x}), {"x": x})
    assert tripped
    assert np.isfinite(y).all()


def in_both_layouts(model, x, lanes=None):
    node = only_node(model, lanes)
    wanted = run_onnxruntime(model, {"x": x})["y"]
    for layout in (None, channels_last(x.ndim)):
        node.input(0).layout = node.output.layout = layout
        (found,), tripped = run_node(node, [x] + [None] * (len(node.inputs) - 1), lanes=lanes)
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5, strict=True)
        assert not tripped


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pools(op):
    x = floats(2, 37, 7, 6)
    in_both_layouts(make_model(f"y = {op}(x)", {"x": x}), x)


RESIZES = [
    ('mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"', (2, 2)),
    ('mode="nearest"', (0.75, 1.5)),
    ('mode="linear"', (2, 3)),
    ('mode="linear"', (1, 0.5)),
    ('mode="linear", coordinate_transformation_mode="align_corners"', (2.5, 1)),
    ('mode="cubic"', (2, 2)),
]


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize(("attributes", "scales"), RESIZES)
def test_resize(attributes, scales, lanes):
    x, constants = floats(2, 11, 8, 18), {"s": np.array([1, 1, *scales], np.float32)}
    in_both_layouts(make_model(f"y = Resize<{attributes}>(x, , s)", {"x": x}, constants), x, lanes)


@pytest.mark.parametrize("lanes", WIDTHS)
def test_lrn(lanes):
    check("y = LRN<size=5, alpha=0.3>(x)", floats(2, 19, 5, 4), lanes=lanes)
    check("y = LRN<size=9, alpha=0.1, beta=0.6, bias=2.0>(x)", floats(1, 3, 2, 4), lanes=lanes)


def test_lrn_of_even_size_reaches_further_up():
    x = np.array([1, 2, 3], np.float32).reshape(1, 3, 1, 1)
    model = make_model("y = LRN<size=2, alpha=2.0, beta=1.0>(x)", {"x": x})
    y, _ = run_natively(model, {"x": x})
    np.testing.assert_allclose(y.ravel(), [1 / 6, 2 / 14, 3 / 10], rtol=1e-6)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize("op", ["InstanceNormalization", "GroupNormalization<num_groups=3>"])
def test_instance_and_group_normalization(op, lanes):
    x, constants = floats(2, 21, 45, 31) + 3, {"s": floats(21), "b": floats(21)[::-1]}
    in_both_layouts(make_model(f"y = {op}(x, s, b)", {"x": x}, constants, opset=21), x, lanes)


def test_normalization_of_a_narrow_spread_far_from_zero():
    x = floats(1, 2, 4096) + 1000
    constants = {"s": np.ones(2, np.float32), "b": np.zeros(2, np.float32)}
    model = make_model("y = InstanceNormalization(x, s, b)", {"x": x}, constants)
    exact = x.astype(np.float64) - x.mean(2, np.float64, keepdims=True)
    exact /= np.sqrt(exact.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(run_natively(model, {"x": x})[0], exact, atol=1e-4)
