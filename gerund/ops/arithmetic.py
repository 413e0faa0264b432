"""Elementwise operators of several tensors, which broadcast."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gerund.graph import Array, Dim, DType, Node, NotStatic, Symbol
from gerund.graph.dims import any_integer, is_nonnegative
from gerund.graph.dtypes import BOOL
from gerund.ops.core.cuts import broadcast_cuts
from gerund.ops.core.operator import DTypeRule, Operand, Operator, dtype_of
from gerund.ops.core.rules import (
    FLOATS,
    INDEX_TYPES,
    INTEGER_TYPES,
    NUMBER_TYPES,
    NUMBERS,
    broadcast_shape,
    choice,
    common_dtype,
    content,
    expect_dtype,
    required,
    typed,
)

_BOOLEANS = typed(frozenset({BOOL}))
_INTEGERS = typed(INTEGER_TYPES)
_ORDERED = typed(NUMBER_TYPES, result=BOOL)


def _check_divisor(a: Array, b: Array) -> None:
    if b.dtype.kind in "iu" and a.size and not b.all():
        raise ZeroDivisionError("integer division by zero")


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    _check_divisor(a, b)
    # ONNX rounds toward zero, and numpy down.
    return (a - np.fmod(a, b)) // b


def _mod(node: Node, a: Array, b: Array) -> Any:
    _check_divisor(a, b)
    return np.fmod(a, b) if node.attrs.get("fmod", 0) else np.mod(a, b)


def _power(base: Array, exponent: Array) -> Any:
    if base.dtype.kind == "f":
        exact = exponent.dtype.kind == "f" and exponent.itemsize <= base.itemsize
        return np.power(base, exponent if exact else exponent.astype(np.float64)).astype(base.dtype)
    if exponent.dtype.kind == "f":
        return np.power(base.astype(np.float64), exponent).astype(base.dtype)
    whole = np.power(base.astype(np.int64), np.abs(exponent).astype(np.int64))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole).astype(base.dtype)


def _power_dtype(node: Node) -> DType:
    expect_dtype(node, NUMBER_TYPES, 0, 1)
    return dtype_of(node)


def _shift(node: Node, x: Array, count: Array) -> Any:
    required(node, "direction")
    return x << count if choice(node, "direction", "LEFT", "RIGHT") == "LEFT" else x >> count


def _where_dtype(node: Node) -> DType:
    common_dtype(node, (0,), frozenset({BOOL}))
    return common_dtype(node, (1, 2))


def _divide_dims(a: Dim, b: Dim) -> Dim:
    if b != 0 and is_nonnegative(a) and is_nonnegative(b):
        return a // b
    if not (isinstance(a, Symbol) or isinstance(b, Symbol)) or b == 0:
        raise NotStatic
    return any_integer(Symbol.derived("Div", a, b))


def _equal_dims(a: Dim, b: Dim) -> bool:
    if a == b:
        return True
    if is_nonnegative(a - b - 1) or is_nonnegative(b - a - 1):
        return False
    raise NotStatic


def _on_dims(function: Callable[[Dim, Dim], object]) -> Callable[..., Array]:
    def rule(node: Node, a: Operand, b: Operand) -> Array:
        # Symbols never wrap around, so shape arithmetic is not followed in narrower integers.
        if dtype_of(node) not in INDEX_TYPES:
            raise NotStatic
        return np.asarray(np.frompyfunc(function, 2, 1)(content(a), content(b)), object)

    return rule


def _where_dims(node: Node, condition: Operand, a: Operand, b: Operand) -> Array:
    return np.where(condition.array(), content(a), content(b))


def _folding(
    name: str,
    function: Callable[[Array, Array], Any],
    dtype: DTypeRule,
    on_dims: Callable[[Dim, Dim], object] | None = None,
) -> Operator:
    return Operator(
        name,
        broadcast_shape,
        lambda node, *inputs: reduce(function, inputs),
        dtype,
        symbolic=None if on_dims is None else _on_dims(on_dims),
        cut=broadcast_cuts,
    )


OPERATORS = (
    _folding("Add", np.add, NUMBERS, lambda a, b: a + b),
    _folding("Sub", np.subtract, NUMBERS, lambda a, b: a - b),
    _folding("Mul", np.multiply, NUMBERS, lambda a, b: a * b),
    _folding("Div", _divide, NUMBERS, _divide_dims),
    _folding("Pow", _power, _power_dtype),
    _folding("Max", np.maximum, NUMBERS),
    _folding("Min", np.minimum, NUMBERS),
    _folding("Sum", np.add, NUMBERS),
    _folding("And", np.logical_and, _BOOLEANS),
    _folding("Or", np.logical_or, _BOOLEANS),
    _folding("Xor", np.logical_xor, _BOOLEANS),
    _folding("BitwiseAnd", np.bitwise_and, _INTEGERS),
    _folding("BitwiseOr", np.bitwise_or, _INTEGERS),
    _folding("BitwiseXor", np.bitwise_xor, _INTEGERS),
    _folding("Equal", np.equal, typed(result=BOOL), _equal_dims),
    _folding("Greater", np.greater, _ORDERED),
    _folding("GreaterOrEqual", np.greater_equal, _ORDERED),
    _folding("Less", np.less, _ORDERED),
    _folding("LessOrEqual", np.less_equal, _ORDERED),
    Operator("BitShift", broadcast_shape, _shift, _INTEGERS, cut=broadcast_cuts),
    Operator(
        "Mean",
        broadcast_shape,
        lambda node, *xs: reduce(np.add, xs) / len(xs),
        FLOATS,
        cut=broadcast_cuts,
    ),
    Operator("Mod", broadcast_shape, _mod, NUMBERS, cut=broadcast_cuts),
    Operator(
        "Where",
        broadcast_shape,
        lambda node, condition, a, b: np.where(condition, a, b),
        _where_dtype,
        symbolic=_where_dims,
        cut=broadcast_cuts,
    ),
)
