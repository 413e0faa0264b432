"""Conversions to and from quantised tensors, and products of those."""

from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, DType, Node, Shape, format_shape
from gerund.graph.dtypes import FLOAT32, HALF_TYPES, INT32, from_onnx
from gerund.ops.casts import convert, is_integer
from gerund.ops.convolution import conv_shape, convolve
from gerund.ops.core.cuts import along_other_axes, by_batch, is_single
from gerund.ops.core.operator import Cut, Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    axis_of,
    common_dtype,
    expect_broadcast_to,
    expect_dtype,
    expect_shape,
    expect_single,
    replaced,
    typed,
)
from gerund.ops.normalization import per_channel
from gerund.ops.products import matmul, product_cuts, product_shape

_UINT8 = np.dtype(np.uint8)
BYTES = frozenset({_UINT8, np.dtype(np.int8)})


def dequantizes_weights(node: Node) -> bool:
    """Whether it makes floats of constant bytes that a layer could multiply as they are."""
    if node.op_type != "DequantizeLinear" or node.domain or node.input(0).constant is None:
        return False
    return node.input(0).dtype in BYTES and any(
        index == 1 and reader.op_type in ("Conv", "Gemm", "MatMul") and (node.output.rank or 0) > 1
        for reader, index in node.output.uses
    )


def _may_be_single(operand: Operand) -> bool:
    return all(dim == 1 or not isinstance(dim, int) for dim in operand.shape)


def _scaled_shape(node: Node, x: Operand, scale: Operand, zero: Operand | None = None) -> Shape:
    if _may_be_single(scale) and (zero is None or _may_be_single(zero)):
        return x.shape
    axis, block = axis_of(node, len(x.shape), 1), node.attrs.get("block_size", 0)
    if block > 0:
        wanted = replaced(x.shape, axis, (x.shape[axis] + block - 1) // block)
    else:
        wanted = (x.shape[axis],)
    expect_shape(scale, wanted, "the scale")
    expect_shape(zero, wanted, "the zero point")
    return x.shape


def _spread(node: Node, parameter: Array, x: Array) -> Array:
    """A scale or zero point in a shape that broadcasts to `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis, block = axis_of(node, x.ndim, 1), node.attrs.get("block_size", 0)
    if block > 0:
        return np.asarray(parameter.take(np.arange(x.shape[axis]) // block, axis))
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - axis - 1))


def _quantized_dtype(node: Node) -> DType:
    declared = from_onnx(node.attrs["output_dtype"]) if node.attrs.get("output_dtype") else None
    if not node.optional_input(2):
        return _UINT8 if declared is None else declared
    if declared is not None and declared != dtype_of(node, 2):
        problem = f"output_dtype is {declared}, but the zero point's type is {dtype_of(node, 2)}"
        raise GerundError(Code.INVALID_MODEL, f"{node}: {problem}")
    return dtype_of(node, 2)


def _saturated(steps: Array, zero: Array | int, dtype: DType, saturate: bool = True) -> Array:
    if not is_integer(dtype):
        # Adding a zero would lose the sign of -0.
        return convert(
            np.asarray(steps + zero if np.any(zero) else steps), dtype, saturate=saturate
        )
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    # NaN goes to the lowest step, as it does in x86's conversions.
    return convert(
        np.asarray(np.fmin(np.fmax(np.rint(steps) + zero, limits.min), limits.max)), dtype
    )


def _quantize(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    steps = x.astype(FLOAT32, copy=False) / _spread(node, scale.astype(FLOAT32), x)
    precision = node.attrs.get("precision")
    if (divided_as := from_onnx(precision) if precision else dtype_of(node, 1)) in HALF_TYPES:
        steps = steps.astype(divided_as).astype(FLOAT32)
    offset = 0 if zero is None else _spread(node, convert(zero, FLOAT32), x)
    return _saturated(steps, offset, _quantized_dtype(node), bool(node.attrs.get("saturate", 1)))


def _dequantized_dtype(node: Node) -> DType:
    common_dtype(node, (0, 2))
    declared = node.attrs.get("output_dtype")
    return from_onnx(declared) if declared else dtype_of(node, 1)


def _dequantize(node: Node, x: Array, scale: Array, zero: Array | None = None) -> Any:
    steps = convert(x, FLOAT32)
    if zero is not None:
        steps = steps - _spread(node, convert(zero, FLOAT32), x)
    return steps * _spread(node, scale.astype(FLOAT32), x)


def _quantize_dynamically(node: Node, x: Array) -> list[Any]:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.float32(1) if low == high else (high - low) / np.float32(255)
    zero = _saturated(-low / scale, 0, _UINT8)
    return [_saturated(x / scale, zero.astype(FLOAT32), _UINT8), scale, zero]


def _centred(x: Array, zero: Array | None) -> Array:
    """Without its zero point, in float64: BLAS then sums products of bytes exactly."""
    values = x.astype(np.float64)
    return values if zero is None else values - zero.astype(np.float64)


def _wrapped(sums: Array) -> Array:
    return sums.astype(np.int64).astype(INT32)


def _per_row(parameter: Array) -> Array:
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _per_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _expect_per_line(parameter: Operand | None, matrix: Shape, summed: int, what: str) -> None:
    """One number, or one for each row of the left or each column of the right operand."""
    if parameter is None or _may_be_single(parameter):
        return
    if len(matrix) < 2:
        raise ValueError(f"{what} is {format_shape(parameter.shape)}, not a single number")
    if len(parameter.shape) == 1:
        expect_shape(parameter, (matrix[-3 - summed],), what)
    else:
        expect_broadcast_to(parameter, replaced(matrix, len(matrix) + summed, 1), what)


def _integer_product_shape(
    node: Node, a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None
) -> Shape:
    _expect_per_line(a_zero, a.shape, -1, "A's zero point")
    _expect_per_line(b_zero, b.shape, -2, "B's zero point")
    return product_shape(a.shape, b.shape)


def _integer_dtype(node: Node) -> DType:
    common_dtype(node, (0, 2), BYTES)
    common_dtype(node, (1, 3), BYTES)
    return INT32


def _centred_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    return matmul(
        _centred(a, None if a_zero is None else _per_row(a_zero)),
        _centred(b, None if b_zero is None else _per_column(b_zero)),
    )


def _integer_product(
    node: Node, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return _wrapped(_centred_product(a, b, a_zero, b_zero))


def _expect_per_filter(parameter: Operand | None, filters: Dim, what: str) -> None:
    if parameter and not _may_be_single(parameter):
        expect_shape(parameter, (filters,), what)


def _integer_conv_shape(
    node: Node, x: Operand, w: Operand, x_zero: Operand | None = None, w_zero: Operand | None = None
) -> Shape:
    shape = conv_shape(node, x, w)
    expect_single(x_zero, "the input's zero point")
    _expect_per_filter(w_zero, shape[1], "the weight's zero point")
    return shape


def _integer_conv(
    node: Node, x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None
) -> Array:
    w_zero = None if w_zero is None else per_channel(w_zero.ravel(), w.ndim + 1)
    return _wrapped(convolve(node, _centred(x, x_zero), _centred(w, w_zero)))


# The QLinear operators take (tensor, scale, zero point) twice, then the output's two.
def _linear_dtype(node: Node) -> DType:
    common_dtype(node, (0, 2))
    common_dtype(node, (3, 5))
    expect_dtype(node, frozenset({INT32}), 8)
    return dtype_of(node, 7)


def _linear_product_shape(node: Node, *inputs: Operand) -> Shape:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    _expect_per_line(a_scale, a.shape, -1, "A's scale")
    _expect_per_line(b_scale, b.shape, -2, "B's scale")
    shape = _integer_product_shape(node, a, b, a_zero, b_zero)
    _expect_per_line(y_scale, shape, -1, "the output's scale")
    _expect_per_line(y_zero, shape, -1, "the output's zero point")
    return shape


def _requantized(node: Node, sums: Array, gain: Array, zero: Array) -> Array:
    return _saturated(sums.astype(FLOAT32) * gain, convert(zero, FLOAT32), dtype_of(node, 7))


def _linear_product(node: Node, *inputs: Array) -> Array:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = inputs
    gain = _per_row(a_scale) * _per_column(b_scale) / _per_row(y_scale)
    return _requantized(node, _centred_product(a, b, a_zero, b_zero), gain, _per_row(y_zero))


def _linear_conv_shape(node: Node, *inputs: Operand) -> Shape:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    shape = _integer_conv_shape(node, x, w, x_zero, w_zero)
    for parameter in (x_scale, y_scale, y_zero):
        expect_single(parameter, "a scale or zero point of the input or output")
    _expect_per_filter(w_scale, shape[1], "the weight's scale")
    expect_shape(bias[0] if bias else None, shape[1:2], "the bias")
    return shape


def _linear_conv(node: Node, *inputs: Array) -> Array:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = _integer_conv(node, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        sums = sums + per_channel(bias[0], x.ndim)
    gain = per_channel((x_scale * w_scale / y_scale).ravel(), x.ndim)
    return _requantized(node, sums, gain, y_zero.reshape(()))


def _scaled_axes(
    node: Node, x: Operand, scale: Operand, zero: Operand | None = None
) -> Sequence[int]:
    if is_single(scale) and is_single(zero):
        return ()
    rank = len(x.shape)
    return range(rank) if node.attrs.get("block_size") else [axis_of(node, rank, 1)]


def _integer_product_cuts(
    node: Node, a: Operand, b: Operand, a_zero: Operand | None = None, b_zero: Operand | None = None
) -> Iterator[Cut]:
    for cut in product_cuts(node, a, b) if is_single(a_zero) else ():
        if is_single(b_zero) or cut.inputs[1] is None:
            yield cut
        elif b_zero and len(b_zero.shape) == 1:
            yield Cut(
                (*cut.inputs, None, 0 if cut.inputs[1] == len(b.shape) - 1 else None), cut.output
            )


def _linear_product_cuts(node: Node, a: Operand, *others: Operand) -> Iterator[Cut]:
    a_scale, a_zero, b, _, _, y_scale, y_zero = others
    if len(b.shape) == 2 and all(map(is_single, (a_scale, a_zero, y_scale, y_zero))):
        yield from (Cut((axis,), axis) for axis in range(len(a.shape) - 1))


_SCALED_CUTS = along_other_axes(_scaled_axes)


OPERATORS = (
    Operator("QuantizeLinear", _scaled_shape, _quantize, _quantized_dtype, cut=_SCALED_CUTS),
    Operator("DequantizeLinear", _scaled_shape, _dequantize, _dequantized_dtype, cut=_SCALED_CUTS),
    Operator(
        "DynamicQuantizeLinear",
        lambda node, x: [x.shape, (), ()],
        _quantize_dynamically,
        typed(frozenset({FLOAT32}), result=[_UINT8, FLOAT32, _UINT8]),
    ),
    Operator(
        "MatMulInteger",
        _integer_product_shape,
        _integer_product,
        _integer_dtype,
        cut=_integer_product_cuts,
    ),
    Operator("ConvInteger", _integer_conv_shape, _integer_conv, _integer_dtype, cut=by_batch),
    Operator(
        "QLinearMatMul",
        _linear_product_shape,
        _linear_product,
        _linear_dtype,
        cut=_linear_product_cuts,
    ),
    Operator("QLinearConv", _linear_conv_shape, _linear_conv, _linear_dtype, cut=by_batch),
)
