import ml_dtypes
import numpy as np
import pytest

from tests.distances import relative_l2
from tests.drivers.harness import WIDTHS
from tests.drivers.spatial_support import kernel_name, make_model, run_natively
from tests.runtime.support import floats, run_onnxruntime

# (image, weights, attributes)
DIRECT = [
    ((1, 24, 5, 7), (40, 24, 1, 1), ""),
    ((2, 700, 7, 7), (35, 700, 1, 1), ""),
    ((1, 9, 1, 1), (5, 9, 1, 1), ""),
    ((1, 16, 9, 8), (16, 16, 1, 1), "strides=[2,2]"),
    ((1, 8, 4, 4), (8, 8, 1, 1), "pads=[0,0,1,2]"),
    ((2, 3, 33, 31), (20, 3, 7, 7), "strides=[2,2], pads=[3,3,3,3]"),
    ((1, 3, 12, 13), (17, 3, 3, 2), "dilations=[2,3], pads=[1,4,2,0]"),
    ((1, 1, 10, 11), (6, 1, 5, 5), 'auto_pad="SAME_LOWER", strides=[3,2]'),
    ((1, 5, 11, 9), (7, 5, 3, 3), "pads=[1,1,1,1]"),
    ((1, 70, 6, 5), (33, 70, 3, 3), "strides=[2,1], pads=[5,0,4,1]"),
    ((2, 18, 8, 7), (15, 6, 3, 3), "group=3, pads=[1,1,1,1]"),
    ((1, 24, 14, 14), (136, 6, 1, 1), "group=4"),
    ((1, 6, 7, 7), (12, 1, 3, 3), "group=6"),
    ((1, 4, 7, 7), (6, 2, 2, 2), "group=2"),
    ((1, 7, 1, 1), (9, 7, 3, 3), "pads=[1,1,1,1]"),
]
OTHER_RANKS = [
    ((2, 10, 301), (5, 10, 7), "pads=[3,3]"),
    ((1, 13, 40), (19, 13, 3), "dilations=[9], pads=[9,9]"),
    ((1, 1, 400), (16, 1, 10), "strides=[5]"),
    ((1, 6, 5, 6, 7), (10, 6, 3, 2, 3), "pads=[1,0,1,1,1,1], strides=[1,2,1]"),
    ((1, 2, 4, 5, 6), (9, 2, 2, 3, 3), "pads=[1,1,1,0,1,1]"),
]
DEPTHWISE = [
    ((2, 77, 9, 10), (77, 1, 3, 3), "group=77, pads=[1,1,1,1]"),
    ((1, 144, 29, 28), (144, 1, 3, 3), "group=144, pads=[0,0,1,1], strides=[2,2]"),
    ((1, 5, 3, 20), (5, 1, 5, 5), "group=5, pads=[7,4,6,4], dilations=[1,2]"),
    ((1, 24, 33), (24, 1, 3), "group=24, pads=[9,9], dilations=[9]"),
]
NARROW = [
    ((2, 77, 6, 9), (3, 77, 3, 3), "pads=[1,1,1,1]"),
    ((1, 32, 301), (1, 32, 7), "pads=[3,3]"),
]
LONG = [
    ((2, 1, 5001), (1, 1, 64), "strides=[2], pads=[31,40]"),
    ((1, 1, 1, 900), (36, 1, 1, 100), "strides=[1,50]"),
    ((2, 8, 7, 41), (8, 8, 3, 17), "pads=[3,8,1,8], dilations=[2,1], strides=[2,1]"),
    ((1, 5, 3), (3, 5, 16), "pads=[90,7]"),
    ((1, 20, 16), (7, 20, 16), ""),
]
WINOGRAD = [
    ((2, 32, 23, 30), (40, 32, 3, 3), "pads=[1,1,1,1]"),
    ((1, 160, 7, 7), (70, 160, 3, 3), "pads=[1,1,1,1]"),
    ((1, 64, 19, 33), (74, 32, 3, 3), "group=2, pads=[0,3,2,0], dilations=[2,3]"),
    ((1, 48, 200), (35, 48, 5), "pads=[12,12], dilations=[6]"),
]
WINOGRAD_SIZES = [
    ((1, 32, 18, 17), (48, 32, 5, 5), "pads=[2,2,2,2]"),
    ((1, 64, 17, 18), (64, 64, 1, 7), "pads=[0,3,0,3]"),
    ((1, 64, 47, 48), (64, 64, 3, 3), "pads=[1,1,1,1], strides=[2,2]"),
    ((2, 64, 99), (64, 64, 3), "pads=[1,1]"),
    ((1, 64, 500), (64, 64, 7), "pads=[36,36], dilations=[12]"),
]
TRANSPOSED = [
    ((1, 12, 21), (12, 9, 16), "strides=[8], pads=[4,4]"),
    ((1, 8, 5), (8, 8, 2), "strides=[5], output_padding=[3]"),
    ((2, 10, 5, 6), (10, 7, 3, 3), "strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]"),
    ((1, 10, 4, 5), (10, 3, 3, 2), "group=2, strides=[2,3], dilations=[2,2], pads=[3,0,1,1]"),
    ((1, 2, 4, 4), (2, 17, 4, 4), 'strides=[2,2], auto_pad="SAME_UPPER"'),
    ((1, 8, 3, 3), (8, 8, 1, 1), ""),
]


def convolution(image, weights, attributes, op="Conv", **options):
    x, groups = floats(*image), int(attributes.partition("group=")[2].split(",")[0] or 1)
    filters = weights[0] if op == "Conv" else weights[1] * groups
    constants = {"w": floats(*weights), "b": floats(filters)}
    body = f"y = {op}{attributes and f'<{attributes}>'}(x, w, b)"
    return make_model(body, {"x": x}, constants, **options), {"x": x}


def check(model, inputs, algorithm, lanes=None, threads=2):
    assert kernel_name(model, lanes) == f"conv {algorithm}"
    found, tripped = run_natively(model, inputs, lanes, threads)
    assert relative_l2(found, run_onnxruntime(model, inputs)["y"]) < 1e-5
    assert not tripped


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize(
    ("algorithm", "case"),
    [("direct", case) for case in DIRECT]
    + [("depthwise", case) for case in DEPTHWISE]
    + [("narrow", case) for case in NARROW]
    + [("long", case) for case in LONG]
    + [("winograd", case) for case in WINOGRAD],
    ids=str,
)
def test_convolutions_match_onnxruntime_at_every_width(algorithm, case, lanes):
    check(*convolution(*case), algorithm, lanes)


@pytest.mark.parametrize("case", OTHER_RANKS, ids=str)
def test_one_and_three_dimensions(case):
    check(*convolution(*case), "direct")


@pytest.mark.parametrize("case", WINOGRAD_SIZES, ids=str)
def test_winograd_with_other_kernels_and_strides(case):
    check(*convolution(*case), "winograd")


@pytest.mark.parametrize("case", TRANSPOSED, ids=str)
def test_transposed_convolutions(case):
    check(*convolution(*case, op="ConvTranspose"), "direct")


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(
    ("algorithm", "case"),
    [("direct", DIRECT[5]), ("depthwise", DEPTHWISE[1]), ("winograd", WINOGRAD[0])],
    ids=str,
)
def test_other_thread_counts(algorithm, case, threads):
    check(*convolution(*case), algorithm, threads=threads)


@pytest.mark.parametrize("sides", [(1, 1), (2, 9), (13, 5)])
def test_winograd_chosen_for_unknown_sizes_runs_tiny_images(sides):
    case = (1, 32, *sides), (32, 32, 3, 3), "pads=[1,1,1,1]"
    check(*convolution(*case, symbolic=True), "winograd")


def test_long_windows_with_a_gain_for_each_channel_and_a_residual():
    inputs = {"x": floats(2, 1, 300), "skip": floats(2, 3, 67)}
    body = "a = Conv<strides=[4]>(x, w)  b = Mul(a, gain)  c = Add(b, skip)  y = Relu(c)"
    model = make_model(body, inputs, {"w": floats(3, 1, 33), "gain": floats(3, 1)})
    check(model, inputs, "long")
    inputs["skip"][1, 2, 66] = -np.inf
    assert run_natively(model, inputs)[1]


BLOCK = """
    padded = Pad(x, pads)
    sums = Conv<group={groups}>(padded, w)
    normal = BatchNormalization(sums, scale, shift, mean, variance)
    gained = Mul(normal, gain)
    joined = Add(gained, skip)
    y = Relu(joined)
"""
BLOCKS = {"direct": (12, 1), "depthwise": (36, 36), "winograd": (32, 1)}


def block(algorithm, dtype=np.float32, widen=False):
    """Pad, Conv, BatchNormalization, a gain for each channel, a residual and Relu."""
    (channels, groups), rng = BLOCKS[algorithm], np.random.default_rng(0)

    def draw(*shape, low=-1):
        array = rng.uniform(low, 1, shape).astype(dtype)
        return array.astype(np.float32) if widen else array

    inputs = {"x": draw(1, channels, 20, 19), "skip": draw(1, 36, 20, 20)}
    constants = {
        "pads": np.array([0, 0, 1, 2, 0, 0, 1, 1]),
        "w": draw(36, channels // groups, 3, 3),
        "variance": draw(36, low=0.5),
        "gain": draw(36, 1, 1),
    } | {name: draw(36) for name in ("scale", "shift", "mean")}
    return make_model(BLOCK.format(groups=groups), inputs, constants), inputs


@pytest.mark.parametrize("algorithm", BLOCKS)
def test_a_whole_block_is_one_kernel(algorithm):
    check(*block(algorithm), algorithm, lanes=8)


@pytest.mark.parametrize(
    ("algorithm", "dtype"),
    [("direct", np.float16), ("depthwise", ml_dtypes.bfloat16), ("winograd", np.float16)],
)
def test_half_types_are_rounded_only_when_stored(algorithm, dtype):
    found, _ = run_natively(*block(algorithm, dtype), lanes=8)
    exact = run_onnxruntime(*block(algorithm, dtype, widen=True))["y"]
    assert found.dtype == dtype
    half_a_step = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(found.astype(np.float32), exact, half_a_step, atol=1e-4)


@pytest.mark.parametrize("algorithm", BLOCKS)
def test_nan_reaches_every_output_that_reads_it(algorithm):
    model, inputs = block(algorithm)
    inputs["x"][0, 3, 19, 18] = np.nan
    found, tripped = run_natively(model, inputs, lanes=8)
    assert tripped
    assert np.isnan(found[0, 3, 18:, 18:]).all()
    assert np.isfinite(found[:, :, :16]).all()


@pytest.mark.parametrize("algorithm", BLOCKS)
def test_the_guard_sees_an_infinity_that_relu_hides(algorithm):
    model, inputs = block(algorithm)
    inputs["skip"][0, 35, 19, 19] = -np.inf
    found, tripped = run_natively(model, inputs, lanes=8)
    assert tripped
    assert np.isfinite(found).all()
