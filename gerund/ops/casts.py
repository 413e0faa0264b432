"""Conversions between element types."""

import ml_dtypes
import numpy as np

from gerund.graph import Array, DType, Node, NotStatic
from gerund.graph.dtypes import BOOL, INT32, INT64, STRING, from_onnx
from gerund.ops import numerals
from gerund.ops.core.cuts import broadcast_cuts
from gerund.ops.core.operator import Operand, Operator, dtype_of
from gerund.ops.core.rules import choice, content, required, same_shape

_EXPONENT_ONLY = np.dtype(ml_dtypes.float8_e8m0fnu)


def is_integer(dtype: DType) -> bool:
    """Whether the type is an integer of any width, those narrower than a byte too."""
    return "int" in dtype.name


def convert(x: Array, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Array:
    """ONNX's Cast. Only the 8-bit floats heed `saturate`, and only float8_e8m0 `round_mode`."""
    if x.dtype == dtype:
        return x
    # ml_dtypes has no direct conversion between most of its types.
    if x.dtype.type.__module__ == "ml_dtypes":
        x = x.astype(np.int8 if is_integer(x.dtype) else np.float32)
    if dtype == STRING:
        return numerals.written(x)
    if x.dtype == STRING and (is_integer(dtype) or dtype == BOOL):
        x = numerals.read_integers(x, signed=dtype.kind != "u")
    elif x.dtype == STRING:
        x = numerals.read_floats(x)
    if dtype == _EXPONENT_ONLY:
        return _to_exponent(x, saturate, round_mode)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = np.clip(x, -largest, largest)
    if is_integer(dtype) and dtype.kind == "V":
        x = x.astype(np.int64)
    return np.asarray(x).astype(dtype)


def _to_exponent(x: Array, saturate: bool, round_mode: str) -> Array:
    size = np.abs(x.astype(np.float64))
    fraction, exponent = np.frexp(size)
    carry = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    code = np.where(size == 0, -1, np.where(np.isinf(size), 255, exponent + 126 + carry))
    code = np.clip(code, 0, 254) if saturate else np.where((code < 0) | (code > 254), 255, code)
    return np.asarray(np.where(np.isnan(size), 255, code).astype(np.uint8).view(_EXPONENT_ONLY))


def _target(node: Node) -> DType:
    return dtype_of(node, 1) if len(node.inputs) > 1 else from_onnx(required(node, "to"))


def _cast(node: Node, x: Array, like: Array | None = None) -> Array:
    return convert(
        x,
        _target(node),
        saturate=bool(node.attrs.get("saturate", 1)),
        round_mode=choice(node, "round_mode", "up", "down", "nearest"),
    )


def _cast_dims(node: Node, x: Operand, like: Operand | None = None) -> Array:
    dims, target = content(x), _target(node)
    wraps = any(isinstance(dim, int) and not -(2**31) <= dim < 2**31 for dim in dims.flat)
    if target != INT64 and (target != INT32 or wraps):
        raise NotStatic
    return dims


def _bit_cast(node: Node, x: Array) -> Array:
    source, target = dtype_of(node), _target(node)
    if STRING in (source, target):
        raise ValueError("strings have no bits to cast")
    if source.itemsize != target.itemsize:
        raise ValueError(f"{source} and {target} differ in width")
    return x.astype(source, copy=False).view(target)


OPERATORS = (
    Operator("Cast", same_shape, _cast, _target, symbolic=_cast_dims, cut=broadcast_cuts),
    Operator("CastLike", same_shape, _cast, _target, symbolic=_cast_dims),
    Operator("BitCast", same_shape, _bit_cast, _target, cut=broadcast_cuts),
)
