"""Operators that ONNX Runtime's quantisers write."""

from typing import Any

import numpy as np
from onnx import TensorProto

from gerund.compiler.contrib.body import Body, Expansion
from gerund.graph.dtypes import FLOAT32, ONNX_NUMBERS

_POOL = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def _type_of(body: Body, argument: str) -> int:
    return ONNX_NUMBERS[body.value(argument).dtype or FLOAT32]


def _reals(body: Body, *triples: str) -> list[str]:
    """Each tensor, which is followed by its scale and zero point, dequantised."""
    return [body.op("DequantizeLinear", *triples[i : i + 3]) for i in range(0, len(triples), 3)]


def _steps(body: Body, x: str, scale: str, zero: str, like: str) -> str:
    return body.op("QuantizeLinear", x, scale, zero, output_dtype=_type_of(body, like))


def _standard(op_type: str) -> Expansion:
    return lambda body, *inputs: body.op(op_type, *inputs, **body.only("axis"))


def _on_reals(op_type: str, operands: int, *attributes: str) -> Expansion:
    def expand(body: Body, *inputs: str) -> str:
        body.refuse_if(body.attrs.get("channels_last"), "channels_last")
        *given, scale, zero = (*inputs, "")[: 3 * operands + 2]
        result = body.op(op_type, *_reals(body, *given), **body.only(*attributes))
        return _steps(body, result, scale, zero, inputs[0])

    return expand


def _concat(body: Body, scale: str, zero: str, first: str, *others: str) -> str:
    joined = body.op("Concat", *_reals(body, first, *others), **body.only("axis"))
    return _steps(body, joined, scale, zero, first)


def _where(body: Body, condition: str, *inputs: str) -> str:
    *given, scale, zero = inputs
    return _steps(body, body.op("Where", condition, *_reals(body, *given)), scale, zero, given[0])


def _softmax(body: Body, x: str, x_scale: str, x_zero: str, scale: str, zero: str = "") -> str:
    (reals,), axis = _reals(body, x, x_scale, x_zero), body.attrs.get("axis", -1)
    if body.attrs["opset"] >= 13:
        return _steps(body, body.op("Softmax", reals, axis=axis), scale, zero, x)
    rows = body.op("Softmax", body.op("Flatten", reals, axis=axis))
    return _steps(body, body.op("Reshape", rows, body.op("Shape", x), allowzero=1), scale, zero, x)


def _gemm(body: Body, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, *rest: str) -> str:
    b_zero, bias, scale, zero = (*rest, "", "", "", "")[:4]
    left, right = (
        body.op("Transpose", x) if body.attrs.get(flag) else x
        for x, flag in ((a, "transA"), (b, "transB"))
    )
    sums = body.plus(body.op("MatMulInteger", left, right, a_zero, b_zero), bias)
    gain = body.times(body.op("Mul", a_scale, b_scale), body.attrs.get("alpha", 1.0), a_scale)
    reals = body.op("Mul", body.op("Cast", sums, to=TensorProto.FLOAT), gain)
    return _steps(body, reals, scale, zero, a) if scale else reals


def _product_to_float(body: Body, a: str, b: str, a_scale: str, b_scale: str, *rest: str) -> str:
    a_zero, b_zero, bias = (*rest, "", "", "")[:3]
    body.refuse_if(_type_of(body, b_scale) != TensorProto.FLOAT, "a scale that is not float32")
    sums = body.op("Cast", body.op("MatMulInteger", a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    return body.plus(body.op("Mul", sums, body.op("Mul", a_scale, b_scale)), bias)


def _dynamic_product(body: Body, a: str, b: str, b_scale: str, *rest: str) -> str:
    steps, scale, zero = body.node("DynamicQuantizeLinear", 3, a)
    return _product_to_float(body, steps, b, scale, b_scale, zero, *rest)


def _dynamic_lstm(body: Body, x: str, weights: str, recurrence: str, *rest: str) -> list[str]:
    """Only the weights are rounded; ONNX Runtime also rounds the activations at each step."""
    *optional, w_scale, w_zero, r_scale, r_zero = rest

    def restored(matrix: str, scale: str, zero: str) -> str:
        steps, offset = (body.op("Cast", v, to=TensorProto.FLOAT) for v in (matrix, zero))
        centred = body.op("Sub", steps, body.reshaped(offset, 0, 1, -1))
        reals = body.op("Mul", centred, body.reshaped(scale, 0, 1, -1))
        return body.op("Transpose", reals, perm=[0, 2, 1])

    matrices = restored(weights, w_scale, w_zero), restored(recurrence, r_scale, r_zero)
    return body.node("LSTM", 3, x, *matrices, *optional, **body.attrs)


def _unpacked(body: Body, packed: str, rows: int, columns: int, bits: int) -> str:
    """The first `columns` numbers of each row, from bytes that hold the lowest bits first."""
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        moved = body.op("BitShift", body.reshaped(packed, rows, -1, 1), shifts, direction="RIGHT")
        packed = body.op("BitwiseAnd", moved, np.array(2**bits - 1, np.uint8))
    bounds = (np.array([number], np.int64) for number in (0, columns, 1))
    return body.op("Slice", body.reshaped(packed, rows, -1), *bounds)


def _block_product(body: Body, a: str, packed: str, scales: str, *rest: str) -> str:
    zeros, groups, bias = (*rest, "", "", "")[:3]
    depth, width, block = (body.attrs[name] for name in ("K", "N", "block_size"))
    bits, blocks = body.attrs.get("bits", 4), -(-depth // block)
    body.refuse_if(bits not in (2, 4, 8), f"a width of {bits} bits")
    body.refuse_if(groups, "g_idx")
    body.refuse_if(zeros and _type_of(body, zeros) != TensorProto.UINT8, "a float zero point")
    if zeros:
        zeros = _unpacked(body, zeros, width, blocks, bits)
    else:
        middle = np.array(2 ** (bits - 1), np.uint8)
        sizes = body.op("Shape", body.reshaped(scales, width, blocks))
        zeros = body.op("Expand", middle, sizes)
    steps = _unpacked(body, packed, width, depth, bits)
    layout: dict[str, Any] = {"axis": 1, "block_size": block}
    matrix = body.op(
        "DequantizeLinear", steps, body.reshaped(scales, width, blocks), zeros, **layout
    )
    return body.plus(body.op("MatMul", a, body.op("Transpose", matrix)), bias)


EXPANSIONS: tuple[tuple[str, Expansion], ...] = (
    ("DequantizeLinear", _standard("DequantizeLinear")),
    ("DynamicQuantizeLSTM", _dynamic_lstm),
    ("DynamicQuantizeMatMul", _dynamic_product),
    ("MatMulIntegerToFloat", _product_to_float),
    ("MatMulNBits", _block_product),
    ("QGemm", _gemm),
    ("QLinearAdd", _on_reals("Add", 2)),
    ("QLinearAveragePool", _on_reals("AveragePool", 1, *_POOL)),
    ("QLinearConcat", _concat),
    ("QLinearGlobalAveragePool", _on_reals("GlobalAveragePool", 1)),
    ("QLinearLeakyRelu", _on_reals("LeakyRelu", 1, "alpha")),
    ("QLinearMul", _on_reals("Mul", 2)),
    ("QLinearSigmoid", _on_reals("Sigmoid", 1)),
    ("QLinearSoftmax", _softmax),
    ("QLinearWhere", _where),
    ("QuantizeLinear", _standard("QuantizeLinear")),
)
