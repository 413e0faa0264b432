"""Operators that ONNX Runtime's quantisers write."""

from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from gerund.compiler.contrib.body import Body, Expansion, integers
from gerund.graph import Array
from gerund.graph.dtypes import FLOAT32, INT32, ONNX_NUMBERS

_WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")
_POOL = (*_WINDOW, "ceil_mode", "count_include_pad")


def _reals(body: Body, *triples: str) -> list[str]:
    """Each tensor, which is followed by its scale and zero point, dequantised."""
    return [body.op("DequantizeLinear", *triples[i : i + 3]) for i in range(0, len(triples), 3)]


def _steps(body: Body, x: str, scale: str | Array, zero: str, like: str) -> str:
    return body.op("QuantizeLinear", x, scale, zero, output_dtype=ONNX_NUMBERS[body.dtype(like)])


def _standard(op_type: str) -> Expansion:
    return lambda body, *inputs: body.op(op_type, *inputs, **body.only("axis"))


def _channels_first(body: Body, x: str, is_last: object, compute: Callable[[str], str]) -> str:
    """Computes on channels in ONNX's place, and puts them back if they were last."""
    if not is_last:
        return compute(x)
    last = body.rank(x) - 1
    result = compute(body.op("Transpose", x, perm=[0, last, *range(1, last)]))
    return body.op("Transpose", result, perm=[0, *range(2, last + 1), 1])


def _on_reals(op_type: str, operands: int, *attributes: str) -> Expansion:
    def expand(body: Body, first: str, *rest: str) -> str:
        # ONNX Runtime would count what overhangs the padding, which AveragePool does not.
        overhangs = body.attrs.get("ceil_mode") and body.attrs.get("count_include_pad")
        body.refuse_if(overhangs, "ceil_mode with count_include_pad")
        *others, scale, zero = (*rest, "")[: 3 * operands + 1]

        def compute(x: str) -> str:
            result = body.op(op_type, *_reals(body, x, *others), **body.only(*attributes))
            return _steps(body, result, scale, zero, first)

        return _channels_first(body, first, body.attrs.get("channels_last"), compute)

    return expand


def _conv(body: Body, x: str, *rest: str) -> str:
    def compute(planar: str) -> str:
        return body.op("QLinearConv", planar, *rest, **body.only(*_WINDOW, "dilations", "group"))

    return _channels_first(body, x, body.attrs.get("channels_last"), compute)


def _max_pool(body: Body, x: str) -> str:
    settings = body.only(*_WINDOW, "ceil_mode", "dilations")
    return _channels_first(body, x, True, lambda planar: body.op("MaxPool", planar, **settings))


def _concat(body: Body, scale: str, zero: str, first: str, *others: str) -> str:
    joined = body.op("Concat", *_reals(body, first, *others), **body.only("axis"))
    return _steps(body, joined, scale, zero, first)


def _where(body: Body, condition: str, *inputs: str) -> str:
    *given, scale, zero = inputs
    return _steps(body, body.op("Where", condition, *_reals(body, *given)), scale, zero, given[0])


def _softmax(body: Body, x: str, x_scale: str, x_zero: str, scale: str, zero: str = "") -> str:
    (reals,), axis = _reals(body, x, x_scale, x_zero), body.attrs.get("axis", -1)
    if body.required("opset") >= 13:
        shares = body.op("Softmax", reals, axis=axis)
    else:
        rows = body.op("Softmax", body.op("Flatten", reals, axis=axis))
        shares = body.op("Reshape", rows, body.op("Shape", x), allowzero=1)
    # ONNX Runtime shares out a whole number of steps: only 254 for the usual scale of 1/255.
    steps = body.op("Mul", shares, body.op("Floor", body.op("Reciprocal", scale)))
    return _steps(body, steps, body.number(1, scale), zero, x)


def _gemm(body: Body, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, *rest: str) -> str:
    b_zero, bias, scale, zero = (*rest, "", "", "", "")[:4]
    left, right = (
        body.op("Transpose", x) if body.attrs.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    sums = body.plus(body.op("MatMulInteger", left, right, a_zero, b_zero), bias)
    gain = body.times(body.op("Mul", a_scale, b_scale), body.attrs.get("alpha", 1.0), a_scale)
    reals = body.op("Mul", body.cast(sums, FLOAT32), gain)
    return _steps(body, reals, scale, zero, a) if scale else reals


def product_to_float(
    body: Body, a: str, b: str, a_scale: str, b_scale: str, a_zero: str, b_zero: str, bias: str
) -> str:
    sums = body.cast(body.op("MatMulInteger", a, b, a_zero, b_zero), FLOAT32)
    return body.plus(body.op("Mul", sums, body.op("Mul", a_scale, b_scale)), bias)


def _integer_product(body: Body, a: str, b: str, a_scale: str, b_scale: str, *rest: str) -> str:
    body.refuse_if(body.dtype(b_scale) != FLOAT32, "a scale that is not float32")
    return product_to_float(body, a, b, a_scale, b_scale, *(*rest, "", "", "")[:3])


def _dynamic_product(body: Body, a: str, b: str, b_scale: str, *rest: str) -> str:
    steps, scale, zero = body.node("DynamicQuantizeLinear", 3, a)
    return _integer_product(body, steps, b, scale, b_scale, zero, *rest)


def _dynamic_lstm(body: Body, x: str, weights: str, recurrence: str, *rest: str) -> list[str]:
    """ONNX Runtime also rounds the hidden state at each step, which is left exact here."""
    *optional, w_scale, w_zero, r_scale, r_zero = rest

    def restored(matrix: str, scale: str, zero: str) -> str:
        steps, offset = (body.cast(v, FLOAT32) for v in (matrix, zero))
        centred = body.op("Sub", steps, body.reshaped(offset, 0, 1, -1))
        reals = body.op("Mul", centred, body.reshaped(scale, 0, 1, -1))
        return body.op("Transpose", reals, perm=[0, 2, 1])

    matrices = restored(weights, w_scale, w_zero), restored(recurrence, r_scale, r_zero)
    rounded = body.op("DequantizeLinear", *body.node("DynamicQuantizeLinear", 3, x))
    return body.node("LSTM", 3, rounded, *matrices, *optional, **body.attrs)


def _four_bit_floats(kind: int) -> Array:
    """What each code stands for: FP4's numbers, or NF4's evenly likely values of a normal."""
    if kind == 0:
        sizes = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
        return np.concatenate([sizes, -sizes])
    quantile, outermost = np.vectorize(NormalDist().inv_cdf), 0.9677083
    below, above = np.linspace(1 - outermost, 0.5, 8), np.linspace(0.5, outermost, 9)[1:]
    return np.asarray(quantile([*below, *above]) / quantile(outermost))


def _bnb4_product(body: Body, a: str, packed: str, scales: str) -> str:
    """The weights become floats at load. Blocks run on across rows, high four bits first."""
    depth, width, block, kind = map(body.required, ("K", "N", "block_size", "quant_type"))
    body.refuse_if(kind not in (0, 1), f"quant_type {kind}")
    body.refuse_if(not body.attrs.get("transB", 1), "transB=0")
    pairs = _four_bit_floats(kind).astype(body.dtype(a))[np.stack(divmod(np.arange(256), 16), 1)]
    filled = body.op("Pad", packed, integers(0, -(depth * width) % block // 2))
    blocks = body.reshaped(body.op("Gather", pairs, body.cast(filled, INT32)), -1, block)
    reals = body.reshaped(body.op("Mul", blocks, body.reshaped(scales, -1, 1)), -1)
    matrix = body.op("Slice", reals, integers(0), integers(depth * width))
    return body.op("MatMul", a, body.op("Transpose", body.reshaped(matrix, width, depth)))


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("DequantizeLinear", _standard("DequantizeLinear")),
    ("DynamicQuantizeLSTM", _dynamic_lstm),
    ("DynamicQuantizeMatMul", _dynamic_product),
    ("MatMulBnb4", _bnb4_product),
    ("MatMulIntegerToFloat", _integer_product),
    ("NhwcMaxPool", _max_pool),
    ("QGemm", _gemm),
    ("QLinearAdd", _on_reals("Add", 2)),
    ("QLinearAveragePool", _on_reals("AveragePool", 1, *_POOL)),
    ("QLinearConcat", _concat),
    ("QLinearConv", _conv),
    ("QLinearGlobalAveragePool", _on_reals("GlobalAveragePool", 1)),
    ("QLinearLeakyRelu", _on_reals("LeakyRelu", 1, "alpha")),
    ("QLinearMul", _on_reals("Mul", 2)),
    ("QLinearSigmoid", _on_reals("Sigmoid", 1)),
    ("QLinearSoftmax", _softmax),
    ("QLinearWhere", _where),
    ("QuantizeLinear", _standard("QuantizeLinear")),
)
