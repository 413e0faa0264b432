"""Turns an `Expression` into vector code, for the elementwise kernel and for epilogues."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType

import numpy as np

from gerund.drivers.cpu.dsl import Lanes, Partial, Val, computed_as, fma, halves, lane_count, select
from gerund.drivers.cpu.parts import maths
from gerund.drivers.cpu.tile import TileCode
from gerund.graph import DType
from gerund.graph.dtypes import FLOAT32, FLOAT64, FLOAT_TYPES, HALF_TYPES, INT32, INT64
from gerund.lower.expression import CONSTANT, OPERAND, RESULT, Check, Expression, Term

NATIVE_TYPES = FLOAT_TYPES | {np.dtype(code) for code in "?bBhHiIqQ"}

_LARGEST_UNROLLED_POWER = 8
# Past this, `maths.sin` cannot tell which period an angle is in.
_LARGEST_ANGLE = 2.0**22


def _divide(a: Val, b: Val) -> Val:
    if a.is_float:
        return a / b
    quotient = a // _safe_divisor(b)
    return select(b == -1, -a, quotient) if a.dtype.kind == "i" else quotient


def _safe_divisor(b: Val) -> Val:
    """1 in place of the divisors that trap."""
    return select((b == 0) | (b == -1) if b.dtype.kind == "i" else b == 0, 1, b)


def _modulo(a: Val, b: Val, fmod: int) -> Val:
    rest = maths.library("fmod", a, b) if a.is_float else a % _safe_divisor(b)
    if fmod:
        return rest
    floored = select((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
    return select(rest == 0, rest.apply("copysign", b), floored) if a.is_float else floored


def _shift(a: Val, b: Val, direction: str) -> Val:
    width = 8 * a.dtype.itemsize
    within = (b >= 0) & (b < width)
    if direction == "LEFT":
        return select(within, a << b, 0)
    return select(within, a >> b, a >> (width - 1) >> 1)


def _is_inf(x: Val, detect_negative: int, detect_positive: int) -> Val:
    return ((x == -math.inf) & bool(detect_negative)) | ((x == math.inf) & bool(detect_positive))


def _hard_sigmoid(x: Val, alpha: float, beta: float) -> Val:
    return fma(x, alpha, beta).at_least(0).at_most(1)


def _elu(x: Val, alpha: float) -> Val:
    return select(x < 0, maths.expm1_nonpositive(x) * alpha, x)


def _celu(x: Val, alpha: float) -> Val:
    scaled = x / alpha
    below = maths.expm1_nonpositive(scaled) if alpha > 0 else maths.library("expm1", scaled)
    return select(x < 0, below * alpha, x)


def _shrink(x: Val, bias: float, lambd: float) -> Val:
    real = x if x.is_float else x.to(FLOAT64)
    shrunk = select(real < -lambd, real + bias, select(real > lambd, real - bias, 0))
    return _cast(shrunk, x.dtype)


def _rounding(intrinsic: str) -> Callable[[Val], Val]:
    return lambda x: x.apply(intrinsic) if x.is_float else x


# Attributes arrive as keywords.
OPERATIONS: Mapping[str, Callable[..., Val]] = MappingProxyType({
    "Abs": abs, "Neg": Val.__neg__, "Add": Val.__add__, "Sub": Val.__sub__, "Mul": Val.__mul__,
    "Div": _divide, "Mod": _modulo, "Max": Val.max, "Min": Val.min,
    "And": Val.__and__, "Or": Val.__or__, "Xor": Val.__xor__, "Not": Val.__invert__,
    "BitwiseAnd": Val.__and__, "BitwiseOr": Val.__or__, "BitwiseXor": Val.__xor__,
    "BitwiseNot": Val.__invert__, "BitShift": _shift,
    "Equal": Val.__eq__, "Greater": Val.__gt__, "GreaterOrEqual": Val.__ge__, "Less": Val.__lt__,
    "LessOrEqual": Val.__le__, "IsNaN": Val.is_nan, "IsInf": _is_inf, "Where": select,
    "Ceil": _rounding("ceil"), "Floor": _rounding("floor"), "Round": _rounding("roundeven"),
    "Exp": maths.exp, "Log": maths.log, "Tanh": maths.tanh, "Sigmoid": maths.sigmoid,
    "Softplus": maths.softplus, "Elu": _elu, "Celu": _celu, "Shrink": _shrink,
    "HardSigmoid": _hard_sigmoid,
    "Erf": lambda x: maths.erf(x) if x.is_float else maths.erf(x.to(FLOAT64)).to(x.dtype),
    "Gelu": lambda x, approximate: (maths.gelu_tanh if approximate == "tanh" else maths.gelu)(x),
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "LeakyRelu": lambda x, alpha: select(x < 0, x * alpha, x),
    "Mish": lambda x: x * maths.tanh(maths.softplus(x)),
    "PRelu": lambda x, slope: select(x < 0, x * slope, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: x.at_least(0),
    "Selu": lambda x, alpha, gamma: _elu(x, alpha) * gamma,
    "Sign": lambda x: select(x > 0, 1, select(x < 0, -1, select(x == 0, 0, x))),
    "Softsign": lambda x: x / (abs(x) + 1),
    "Sqrt": lambda x: x.apply("sqrt"),
    "Swish": lambda x, alpha: maths.sigmoid(x * alpha, x),
    "ThresholdedRelu": lambda x, alpha: select(x > alpha, x, 0),
    **{
        op: partial(maths.library, op.lower())
        for op in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan")
    },
})  # fmt: skip

EXPRESSION_OPS = frozenset({*OPERATIONS, "Cast", "Pow", "Sin", "Cos"})


def supports_expression(expression: Expression) -> bool:
    return all(
        term.dtype in NATIVE_TYPES
        and (term.op in EXPRESSION_OPS or term.op in (OPERAND, CONSTANT, RESULT))
        and (term.op != "Pow" or term.dtype in FLOAT_TYPES)
        for term in expression.terms
    )


def emit_expression(
    k: TileCode,
    expression: Expression,
    operand: Callable[[int], Val],
    result: Val | None = None,
    lanes: Lanes | None = None,
) -> Val:
    """The expression's value, to be stored. The guard has already seen it as it will be stored.

    `operand` loads an input of the node by position, as a scalar or a vector. The guard looks
    only at `lanes`, or at all if that is None.
    """
    values: list[Val] = []
    for term in expression.terms:
        if term.op == OPERAND:
            value = operand(term.index)
        elif term.op == RESULT:
            assert result is not None
            value = result
        elif term.op == CONSTANT:
            value = k.constant(term.constant, computed_as(term.dtype))
        else:
            value = _apply(k, expression, term, [values[arg] for arg in term.args], lanes)
        check(k, value, term.check, lanes)
        values.append(value)
    output = values[-1]
    if k.guard:
        check(k, _cast(output, expression.dtype), expression.stored, lanes)
    widest = max(value.lanes for value in values) if lanes is None else lane_count(lanes)
    return output.splat(widest)


def check(k: TileCode, value: Val, kind: Check, lanes: Lanes | None = None) -> None:
    if kind is not Check.NONE:
        k.note(value, lanes, masked=kind is Check.MASKED)


def _apply(
    k: TileCode, expression: Expression, term: Term, args: list[Val], lanes: Lanes | None
) -> Val:
    sources = [expression.terms[arg] for arg in term.args]
    if term.op == "Cast":
        return _cast(args[0], term.dtype)
    if term.op == "Pow":
        return _power(args[0], args[1], sources[1].constant if sources[1].op == CONSTANT else None)
    if term.op in ("Sin", "Cos"):
        return _sinusoid(k, args[0], term.op)
    if term.op in ("Div", "Mod") and not args[1].is_float:
        is_zero = (args[1] == 0) & lanes.mask if isinstance(lanes, Partial) else args[1] == 0
        with k.when(is_zero.any(), likely=False):
            k.fault(k.constant(0))
    if term.op in ("Max", "Min") and sources[0].op == CONSTANT:
        # Second, a constant's test for NaN folds away.
        args = args[::-1]
    return OPERATIONS[term.op](*args, **dict(term.params))


def _cast(x: Val, dtype: DType) -> Val:
    if dtype in HALF_TYPES:
        return halves.widen(halves.narrow(_round_to_odd(x), dtype), dtype)
    if x.is_float and dtype.kind in "iu" and dtype.itemsize < 8:
        # Through a type that holds them all, so that values out of range wrap as in numpy.
        x = x.to(INT64 if dtype == np.uint32 else INT32)
    return x.to(dtype)


def _round_to_odd(x: Val) -> Val:
    """As float32, in such a way that rounding it again is like rounding only once."""
    near = x.to(FLOAT32)
    if x.dtype != FLOAT64:
        return near
    back = near.to(FLOAT64)
    toward_zero = near.view(INT32) - (abs(back) > abs(x)).to(INT32)
    return (toward_zero | (back != x).to(INT32)).view(FLOAT32)


def _power(base: Val, exponent: Val, known: float | None) -> Val:
    if known in (0.5, -0.5):
        root = select(base == -math.inf, math.inf, abs(base.apply("sqrt")))
        return root if known == 0.5 else 1 / root
    if known is not None and known in range(-1, _LARGEST_UNROLLED_POWER + 1):
        product = base.like(1)
        for _ in range(abs(int(known))):
            product *= base
        return 1 / product if known < 0 else product
    return maths.library("pow", base, exponent.to(base.dtype))


def _sinusoid(k: TileCode, x: Val, op: str) -> Val:
    if x.dtype == FLOAT64:
        return maths.library(op.lower(), x)
    result = k.variable(maths.sin(x, 0.5 if op == "Cos" else 0))
    huge = abs(x) > _LARGEST_ANGLE
    with k.when(huge.any(), likely=False):
        result.value = select(huge, maths.library(op.lower(), x), result.value)
    return result.value
