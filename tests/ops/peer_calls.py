"""Calls that the node tests leave out: older opsets, rare attributes, empty tensors, scalars."""

import numpy as np

from tests.ops.single_nodes import call, calls, f32, floats, i64, integers

CUBE, IMAGE, EMPTY, SCALAR = floats(2, 3, 4), floats(2, 4, 7, 6), floats(2, 0, 4), floats()
LARGEST = np.iinfo(np.int64).max
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
AUTO_PADS = ["SAME_UPPER", "SAME_LOWER", "VALID"]
TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


def older_opsets():
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield from (call(name, opset, CUBE) for opset in (9, 11, 13))
        yield from calls(name, 11, CUBE, over={"axis": [0, -2, 2]})
    for name in REDUCTIONS:
        yield call(f"Reduce{name}", 9, CUBE, keepdims=0)
        yield call(f"Reduce{name}", 11, CUBE, axes=[-1, 0])
        yield call(f"Reduce{name}", 18, CUBE, i64(), noop_with_empty_axes=1)
    yield call("Clip", 9, CUBE, min=-0.5)
    yield call("Clip", 9, f32(np.inf, -np.inf, 1), max=0.5)
    yield call("Clip", 11, CUBE, None, np.float32(0.5))
    yield call("Clip", 12, integers(9), np.int64(5), np.int64(-5))
    yield call("Slice", 9, CUBE, starts=[1, -3], ends=[LARGEST, -1], axes=[0, 2])
    yield call("Slice", 9, CUBE, starts=[1], ends=[0])
    yield call("Split", 9, CUBE, outputs=2, axis=1, split=[1, 2])
    yield call("Split", 11, CUBE, outputs=2, axis=-1)
    yield call("Squeeze", 9, floats(1, 3, 1))
    yield call("Squeeze", 11, floats(1, 3, 1), axes=[-1])
    yield call("Unsqueeze", 11, CUBE, axes=[-1, 0, 2])
    yield from calls("Flatten", 11, CUBE, over={"axis": [-3, -1, 3]})
    yield call("TopK", 9, CUBE, outputs=2, k=2, axis=1)
    yield call("TopK", 10, CUBE, i64(3), outputs=2)
    yield call("Scatter", 9, CUBE, i64(2, 0).reshape(1, 1, 2), floats(1, 1, 2), axis=1)
    yield call("OneHot", 9, i64(0, 3, 7), i64(4), f32(2, 5), axis=0)
    yield call("OneHot", 11, i64(0, -1, -5), i64(4), f32(2, 5))
    yield call("Gemm", 9, floats(3, 2), floats(4, 3), floats(2, 1), transA=1, transB=1, beta=0.5)
    yield call("BatchNormalization", 9, IMAGE, *floats(3, 4), np.abs(floats(4)), momentum=0.5)
    yield call("GroupNormalization", 21, IMAGE, *floats(2, 4), num_groups=2)
    yield from (call("Dropout", opset, CUBE, ratio=0.5) for opset in (9, 10))
    yield call("Compress", 9, CUBE, np.array([True, False, True]))
    yield call("DFT", 17, floats(2, 6, 5, 1), np.int64(8), onesided=1)
    for mode in ("constant", "reflect", "edge"):
        yield call("Pad", 9, CUBE, pads=[0, 1, 2, 0, 2, 1], mode=mode, value=3.0)
        yield call("Pad", 11, IMAGE, i64(0, 0, -1, 2, 0, 0, 2, -1), mode=mode)


def resizes():
    image = IMAGE[:1, :2]
    for scales in (f32(1, 1, 2, 3), f32(1, 1, 1.7, 2.5)):
        yield from calls("Upsample", 9, image, scales, over={"mode": ["nearest", "linear"]})
    yield call("Upsample", 7, image, scales=[1.0, 1.0, 2.0, 1.5])
    for scales in (f32(1, 1, 0.6, 0.4), f32(1, 1, 1.7, 2.5)):
        yield from calls("Resize", 10, image, scales, over={"mode": ["nearest", "linear"]})
        over = {
            "mode": ["nearest", "linear", "cubic"],
            "coordinate_transformation_mode": TRANSFORMS,
        }
        yield from calls("Resize", 11, image, f32(), scales, over=over)
    roundings = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
    over = {"nearest_mode": roundings, "coordinate_transformation_mode": TRANSFORMS}
    yield from calls("Resize", 13, image, None, None, i64(1, 2, 10, 4), over=over)
    over = {"mode": ["linear", "cubic"], "antialias": [0, 1], "exclude_outside": [0]}
    yield from calls("Resize", 18, image, None, None, i64(1, 2, 3, 11), over=over)
    for transform in ("tf_half_pixel_for_nn", "pytorch_half_pixel"):
        sizes = i64(1, 2, 1, 9)
        yield call(
            "Resize", 11, image, f32(), f32(), sizes, coordinate_transformation_mode=transform
        )
    yield call("Resize", 13, floats(1, 1, 10), None, f32(1, 1, 0.7))
    yield call("Resize", 13, integers(1, 2, 3, 3, dtype=np.uint8), None, f32(1, 1, 2, 2))


def windows():
    weights, bias = floats(6, 2, 3, 2), floats(6)
    over = {"auto_pad": AUTO_PADS, "strides": [[1, 1], [2, 3]]}
    yield from calls("Conv", 9, IMAGE, weights, bias, group=2, over=over)
    yield call("Conv", 11, IMAGE, weights, group=2, dilations=[2, 3], pads=[3, 0, 1, 2])
    yield call("Conv", 11, floats(1, 2, 4, 5, 3), floats(3, 2, 2, 3, 1), strides=[1, 2, 1])
    yield call("Conv", 11, CUBE, floats(6, 1, 3), group=3, pads=[4, 4])
    spread = floats(4, 3, 3, 2)
    over = {"auto_pad": AUTO_PADS, "strides": [[1, 1], [2, 2]]}
    yield from calls("ConvTranspose", 11, IMAGE, spread, bias, group=2, over=over)
    over = {"output_shape": [[14, 11], [15, 12], [16, 13]]}
    yield from calls("ConvTranspose", 11, IMAGE, spread, strides=[2, 2], over=over)
    odd = {"strides": [3, 2], "dilations": [2, 1], "pads": [1, 0, 2, 1], "output_padding": [2, 1]}
    yield call("ConvTranspose", 9, IMAGE, spread, **odd)
    pool = {"kernel_shape": [3, 2], "strides": [2, 3]}
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield from calls(name, 11, IMAGE, **pool, over={"auto_pad": AUTO_PADS[2:]})
        yield from calls(name, 11, IMAGE, kernel_shape=[2, 3], over={"auto_pad": AUTO_PADS[:2]})
        over = {"ceil_mode": [0, 1], "dilations": [[1, 1], [2, 2]]}
        yield from calls(name, 19, IMAGE, **pool, pads=[1, 0, 2, 1], over=over)
    over = {"ceil_mode": [0, 1], "dilations": [[1, 1], [2, 2]]}
    yield from calls(
        "AveragePool", 19, IMAGE, **pool, pads=[1, 1, 0, 0], count_include_pad=1, over=over
    )
    yield from calls("MaxPool", 12, IMAGE, outputs=2, **pool, over={"storage_order": [0, 1]})
    yield call("MaxPool", 12, integers(1, 2, 5, 5, dtype=np.int8), **pool, pads=[1] * 4)
    yield call("GlobalLpPool", 9, IMAGE, p=3)
    yield call("LRN", 9, IMAGE, size=3, alpha=0.5)
    over = {"mode": ["bilinear", "nearest", "bicubic"], "align_corners": [0, 1]}
    over["padding_mode"] = ["zeros", "border", "reflection"]
    yield from calls("GridSample", 16, IMAGE, floats(2, 3, 5, 2), over=over)
    boxes = f32(0, 1, 5, 4, -2, 2.5, 3, 9).reshape(2, 4)
    over = {"mode": ["avg", "max"], "sampling_ratio": [0, 2]}
    for opset in (10, 16):
        yield from calls("RoiAlign", opset, IMAGE, boxes, i64(1, 0), output_height=2, over=over)
    regions = np.hstack([f32(1, 0)[:, None], boxes])
    yield call("MaxRoiPool", 9, IMAGE, regions, pooled_shape=[2, 3], spatial_scale=0.7)


def recurrences():
    lengths = np.array([5, 2, 3], np.int32)
    for name, gates, states in (("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2)):
        for direction, count in (("forward", 1), ("reverse", 1), ("bidirectional", 2)):
            inputs = [floats(5, 3, 2), floats(count, 4 * gates, 2), floats(count, 4 * gates, 4)]
            inputs += [floats(count, 8 * gates), lengths, *floats(states, count, 3, 4)]
            common = {"outputs": 1 + states, "hidden_size": 4, "direction": direction}
            yield call(name, 9, *inputs, **common)
        yield call(name, 14, *inputs, **common, clip=0.7)
        if name == "GRU":
            yield call(name, 14, *inputs, **common, linear_before_reset=1)
    yield call("LSTM", 14, *inputs, floats(2, 12), **common, input_forget=1)
    functions = ["HardSigmoid", "Softsign", "LeakyRelu", "Sigmoid", "Tanh", "Relu"]
    tuning = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    yield call("LSTM", 14, *inputs, **common, activations=functions, **tuning)


def quantized():
    a = integers(2, 3, 300, dtype=np.uint8, low=0, high=256)
    b = integers(300, 4, dtype=np.uint8, low=0, high=256)
    yield call("MatMulInteger", 10, a, b, np.uint8(3), integers(4, dtype=np.uint8, low=0))
    yield call("MatMulInteger", 10, a[0, 0], b)
    image = integers(1, 4, 5, 5, dtype=np.uint8, low=0)
    weights = integers(6, 2, 3, 3, dtype=np.uint8, low=0)
    yield call("ConvInteger", 10, image, weights, np.uint8(7), np.uint8(9), group=2, pads=[1] * 4)
    scaled = (
        image,
        np.float32(0.5),
        np.uint8(50),
        weights,
        2.0 ** -f32(3, 4, 5, 6, 7, 8),
        np.uint8(50),
    )
    bias = integers(6, dtype=np.int32)
    yield call("QLinearConv", 10, *scaled, np.float32(8), np.uint8(99), bias, group=2, pads=[1] * 4)
    yield call(
        "QuantizeLinear", 10, f32(0.5, 1.5, 2.5, -300, 300, np.inf), np.float32(1), np.int8(1)
    )
    yield call("DequantizeLinear", 13, integers(2, 3, dtype=np.int32), f32(1, 2), axis=-2)
    yield from (call("DynamicQuantizeLinear", 11, x, outputs=3) for x in (CUBE, 0 * CUBE, SCALAR))


def corners():
    for x in (EMPTY, SCALAR):
        yield from (
            call(name, 20, x) for name in ("Erf", "Gelu", "Sigmoid", "Sign", "Shape", "Size")
        )
        yield from (call(name, 14, x, floats(1)) for name in ("Add", "Pow", "Max", "Less"))
        yield call("Cast", 13, x, to=7)
        yield call("Transpose", 13, x)
        yield call("Expand", 13, x, i64(3, 1, 1, 1))
        yield call("Reshape", 13, x, i64(-1, 1))
        yield call("ReduceSum", 13, x, keepdims=0)
    yield from (call(f"Reduce{name}", 18, EMPTY, i64(1)) for name in ("Max", "Prod", "L2"))
    yield from calls("Softmax", 13, EMPTY, over={"axis": [1, 2]})
    yield call("MatMul", 13, floats(3, 0), floats(0, 2))
    yield call("MatMul", 13, EMPTY, floats(4, 2))
    yield call("MatMul", 13, floats(4), floats(2, 4, 3))
    yield call("MatMul", 13, integers(2, 1, 3, 4), integers(5, 4, 2))
    yield call("Concat", 13, EMPTY, CUBE, axis=1)
    yield call("Gather", 13, CUBE, i64(), axis=1)
    yield call("Gather", 13, floats(4), np.int32(-1))
    yield call("Tile", 13, CUBE, i64(1, 0, 2))
    yield call("Pad", 13, EMPTY, i64(0, 1, 0, 0, 1, 0), np.float32(2))
    yield call("NonZero", 13, 0 * CUBE)
    yield call("CumSum", 14, EMPTY, np.int64(1), exclusive=1)
    yield call("Conv", 11, floats(0, 2, 5), floats(3, 2, 2))
    yield call("MaxPool", 12, floats(0, 2, 5), kernel_shape=[2])
    yield call("LayerNormalization", 17, EMPTY, floats(4))
    yield call("TopK", 11, CUBE, i64(0), outputs=2)
    yield from calls(
        "TopK", 11, integers(3, 9, low=0, high=3), i64(5), outputs=2, over={"largest": [0, 1]}
    )
    yield from calls(
        "Unique", 11, integers(9, 2, low=0, high=2), outputs=4, axis=0, over={"sorted": [0, 1]}
    )
    for start, end, step in ((-9, -99, -1), (9, -LARGEST, -2), (1, LARGEST, 2**40), (2, 2, 1)):
        yield call("Slice", 13, CUBE, i64(start), i64(end), i64(-1), i64(step))
    yield from (call("Range", 11, *i64(*bounds)) for bounds in ((5, 5, 1), (5, 0, 2), (9, -2, -4)))
    yield call("Div", 14, i64(-7, 7, -7, LARGEST), i64(2, -2, -2, 3))
    yield from calls("Mod", 13, i64(-7, 7, -7), i64(2, -2, -2), over={"fmod": [0, 1]})
    yield call("Pow", 15, i64(2, -3, 1, 5), i64(10, 3, -2, -1))
    yield call("Pow", 15, f32(-2, 3), i64(3, -2))
    yield call("ReduceMean", 13, integers(3, 4, dtype=np.int32), axes=[1])
    yield call("Erf", 13, np.linspace(-6, 6, 999, dtype=np.float32))
    yield from (call(name, 13, f32(-200, 200, np.nan)) for name in ("Sigmoid", "Softplus", "Erf"))
    for equation in ("b...j,jk", "abc,cd->dba", "...c,cd->...", "azc, cd"):
        yield call("Einsum", 12, CUBE, floats(4, 5), equation=equation)


GROUPS = (older_opsets, resizes, windows, recurrences, quantized, corners)
PEER_CALLS = [single for group in GROUPS for single in group()]
