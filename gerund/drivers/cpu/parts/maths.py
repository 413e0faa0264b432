"""Elementary functions. NaN stays NaN, and infinities give the function's limits.

float32 is vectorised and good to a few units in the last place; float64 calls the C library.
Coefficients are minimax fits, lowest power first.
"""

import math
from collections.abc import Sequence

import numpy as np

from gerund.drivers.cpu.dsl import Val, fma, select
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT32

# (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2.
_EXP = (0.500000006, 0.166665429, 0.0416662816, 0.00836660161, 0.00139464809)
# (log(1 + f) - f + f² / 2) / f³ for 1 + f between √½ and √2.
_LOG = (
    0.333333167, -0.250008104, 0.200022863, -0.16624554, 0.141811923, -0.131287558, 0.128816455,
    -0.078596064,
)  # fmt: skip
# (sin(x) - x) / x³ in x², for |x| <= π / 2.
_SIN = (-0.166666605, 0.00833308817, -0.000198111127, 2.60893261e-06)
# f(x) / x as a quotient of polynomials in x², up to the x where float32 rounds f to 1.
_ERF = (
    (1.12837915, 0.19040752, 0.052748854, 0.00376565815, 0.000284882908, 2.05007012e-06),
    (1, 0.502077012, 0.114109539, 0.014969302, 0.00116254399, 3.80915456e-05),
    3.92,
)
_TANH = (
    (1, 0.13381028, 0.00349559079, 2.06091221e-05, 1.33547089e-08),
    (1, 0.467143436, 0.0258769926, 0.000328563901, 7.77657935e-07),
    9.0,
)
# ln 2 in two parts, the first so short that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer n, and leaves the exponent field of 2**n in the low bits.
_ROUNDER = 1.5 * 2**23 + 127


def library(name: str, *arguments: Val) -> Val:
    """A function of the C library, lane by lane."""
    lanes = max(argument.lanes for argument in arguments)
    result = arguments[0].like(0).splat(lanes)
    symbol = name + "f" if result.dtype == FLOAT32 else name
    for lane in range(lanes):
        scalars = [argument.lane(lane) for argument in arguments]
        called = result.text.call(scalars[0].type, symbol, [(s.type, s.name) for s in scalars])
        result = result.with_lane(lane, Val(result.text, called, result.dtype))
    return result


def exp(x: Val) -> Val:
    if x.dtype == FLOAT64:
        return library("exp", x)
    rounded, fraction = _reduce_exp(x.at_least(-105).at_most(89))
    # Two factors, since 2**n alone may overflow or be subnormal.
    n = (rounded - _ROUNDER).to(INT32)
    return (fraction + 1) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp_nonpositive(x: Val) -> Val:
    """Cheaper than `exp`, and right up to x = 88. Gives 0 for most subnormal results."""
    if x.dtype == FLOAT64:
        return exp(x)
    rounded, fraction = _reduce_exp(x.at_least(-88))
    scale = (rounded.view(INT32) << 23).view(FLOAT32)
    return (fraction + 1) * scale


def expm1_nonpositive(x: Val) -> Val:
    if x.dtype == FLOAT64:
        return library("expm1", x)
    rounded, fraction = _reduce_exp(x.at_least(-30))
    scale = (rounded.view(INT32) << 23).view(FLOAT32)
    return fma(fraction, scale, scale - 1)


def log(x: Val) -> Val:
    if x.dtype == FLOAT64:
        return library("log", x)
    subnormal = x < 2.0**-126
    low = int(np.float32(math.sqrt(0.5)).view(INT32))
    above = select(subnormal, x * 2.0**23, x).view(INT32) - low
    n = (above >> 23).to(FLOAT32) - select(subnormal, x.like(23), 0)
    f = ((above & 0x7FFFFF) + low).view(FLOAT32) - 1
    small = fma(f * f, fma(f, _polynomial(f, _LOG), -0.5), n * _LN2_LOW)
    regular = fma(n, _LN2_HIGH, f + small)
    special = select(x == 0, -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), regular, special)


def softplus(x: Val) -> Val:
    small = exp_nonpositive(-abs(x))
    rounded = small + 1
    # Dividing by what the sum really gained undoes its rounding.
    return x.at_least(0) + select(rounded == 1, small, log(rounded) * (small / (rounded - 1)))


def sigmoid(x: Val, scale: Val | float = 1) -> Val:
    """Times `scale`, for free."""
    return scale / (exp_nonpositive(-x if x.dtype == FLOAT64 else (-x).at_most(89)) + 1)


def tanh(x: Val) -> Val:
    return library("tanh", x) if x.dtype == FLOAT64 else _saturating(x, *_TANH)


def erf(x: Val) -> Val:
    return library("erf", x) if x.dtype == FLOAT64 else _saturating(x, *_ERF)


def gelu(x: Val) -> Val:
    if x.dtype == FLOAT64:
        return x * (erf(x * math.sqrt(0.5)) + 1) * 0.5
    return fma(x, _saturating(x, *_ERF, stretch=math.sqrt(0.5), height=0.5), x * 0.5)


def gelu_tanh(x: Val) -> Val:
    slope = 2 * math.sqrt(2 / math.pi)
    return sigmoid(x * fma(x * x, 0.044715 * slope, slope), x)


def sin(x: Val, half_turns: float = 0) -> Val:
    """sin(x + half_turns * π) for float32 below 2**22."""
    wide = x.to(FLOAT64)
    n = fma(wide, 1 / math.pi, half_turns).apply("roundeven")
    # π in two parts again, with float64 to keep the digits near a zero.
    high = float(np.float32(math.pi))
    r = fma(half_turns - n, math.sin(high), fma(half_turns - n, high, wide)).to(FLOAT32)
    sign = n.to(INT32) << 31
    return (fma(r * r * r, _polynomial(r * r, _SIN), r).view(INT32) ^ sign).view(FLOAT32)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _reduce_exp(x: Val) -> tuple[Val, Val]:
    """n + `_ROUNDER` and f such that exp(x) = 2**n * (1 + f)."""
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return rounded, fma(r * r, _polynomial(r, _EXP), r)


def _power_of_two(n: Val) -> Val:
    return ((n + 127) << 23).view(FLOAT32)


def _saturating(
    x: Val,
    above: Sequence[float],
    below: Sequence[float],
    end: float,
    stretch: float = 1,
    height: float = 1,
) -> Val:
    """height * f(stretch * x) for an odd f that levels off at 1."""
    # Past the end the quotient is constant, so the product climbs into the clamp.
    square = (x * x).at_most((end / stretch) ** 2)
    top = _polynomial(square, [height * c * stretch ** (2 * i + 1) for i, c in enumerate(above)])
    bottom = _polynomial(square, [c * stretch ** (2 * i) for i, c in enumerate(below)])
    return (x * top / bottom).at_least(-height).at_most(height)
