"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from gerund.graph import Array, Node, Shape
from gerund.graph.dtypes import BOOL
from gerund.ops.core.cuts import broadcast_cuts
from gerund.ops.core.operator import DTypeRule, Operand, Operator
from gerund.ops.core.rules import (
    FLOATS,
    INTEGER_TYPES,
    NUMBERS,
    choice,
    expect_broadcast_to,
    expect_single,
    same_shape,
    typed,
)
from gerund.ops.core.special import erf, sigmoid, softplus

PARAMETER_DEFAULTS: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {
        "Celu": {"alpha": 1.0},
        "Elu": {"alpha": 1.0},
        "Gelu": {"approximate": "none"},
        "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
        "IsInf": {"detect_negative": 1, "detect_positive": 1},
        "LeakyRelu": {"alpha": 0.01},
        "Selu": {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
        "Shrink": {"bias": 0.0, "lambd": 0.5},
        "Swish": {"alpha": 1.0},
        "ThresholdedRelu": {"alpha": 1.0},
    }
)


def parameters(node: Node) -> dict[str, Any]:
    """The attributes of an activation, with their defaults filled in."""
    defaults = PARAMETER_DEFAULTS.get(node.attrs.get("original_type", node.op_type), {})
    return {name: node.attrs.get(name, default) for name, default in defaults.items()}


def clip_attributes(node: Node) -> tuple[float | None, float | None]:
    """Clip's bounds before opset 11, where they are attributes; later they are inputs 1 and 2."""
    if node.opset >= 11:
        return None, None
    largest = float(np.finfo(np.float32).max)
    return node.attrs.get("min", -largest), node.attrs.get("max", largest)


def _gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + erf(np.asarray(x * math.sqrt(0.5))))


def _gelu_shape(node: Node, x: Operand) -> Shape:
    choice(node, "approximate", "none", "tanh")
    return x.shape


def _is_inf(x: Array, detect_negative: int, detect_positive: int) -> Any:
    return np.isinf(x) & np.where(x < 0, bool(detect_negative), bool(detect_positive))


def _shrink(x: Array, bias: float, lambd: float) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0))


# Each takes the tensor and the operator's `parameters`.
FLOAT_FUNCTIONS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {
        "Acos": np.arccos,
        "Acosh": np.arccosh,
        "Asin": np.arcsin,
        "Asinh": np.arcsinh,
        "Atan": np.arctan,
        "Atanh": np.arctanh,
        "Ceil": np.ceil,
        "Celu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
        "Cos": np.cos,
        "Cosh": np.cosh,
        "Elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
        "Exp": np.exp,
        "Expm1": np.expm1,
        "Floor": np.floor,
        "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
        "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
        "Log": np.log,
        "Log1p": np.log1p,
        "Mish": lambda x: x * np.tanh(softplus(x)),
        "Reciprocal": np.reciprocal,
        "Round": np.rint,
        "Selu": lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
        "Sigmoid": sigmoid,
        "Sin": np.sin,
        "Sinh": np.sinh,
        "Softplus": softplus,
        "Softsign": lambda x: x / (1 + np.abs(x)),
        "Sqrt": np.sqrt,
        "Swish": lambda x, alpha: x * sigmoid(alpha * x),
        "Tan": np.tan,
        "Tanh": np.tanh,
        "ThresholdedRelu": lambda x, alpha: np.where(x > alpha, x, 0),
    }
)


def _unary(name: str, function: Callable[..., Any], dtype: DTypeRule) -> Operator:
    return Operator(
        name, same_shape, lambda node, x: function(x, **parameters(node)), dtype, cut=broadcast_cuts
    )


def _clip_shape(
    node: Node, x: Operand, low: Operand | None = None, high: Operand | None = None
) -> Shape:
    expect_single(low, "min")
    expect_single(high, "max")
    return x.shape


def _clip(node: Node, x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    bounds = zip((np.maximum, np.minimum), (low, high), clip_attributes(node), strict=True)
    for limit, tensor, attribute in bounds:
        if tensor is not None:
            x = limit(x, tensor.reshape(()))
        elif attribute is not None:
            x = limit(x, attribute)
    return x


def _prelu_shape(node: Node, x: Operand, slope: Operand) -> Shape:
    if node.opset < 7 and any(dim != 1 for dim in slope.shape):
        raise NotImplementedError("a slope per channel, as before opset 7, is not supported")
    expect_broadcast_to(slope, x.shape, "the slope")
    return x.shape


OPERATORS = (
    *(_unary(name, function, FLOATS) for name, function in FLOAT_FUNCTIONS.items()),
    _unary("Abs", np.abs, NUMBERS),
    _unary("BitwiseNot", np.invert, typed(INTEGER_TYPES)),
    _unary("Erf", erf, NUMBERS),
    _unary("IsInf", _is_inf, typed(result=BOOL)),
    _unary("IsNaN", np.isnan, typed(result=BOOL)),
    _unary("Neg", np.negative, NUMBERS),
    _unary("Not", np.logical_not, typed(frozenset({BOOL}))),
    _unary("Relu", lambda x: np.maximum(x, 0), NUMBERS),
    _unary("Shrink", _shrink, NUMBERS),
    _unary("Sign", np.sign, NUMBERS),
    Operator("Clip", _clip_shape, _clip, NUMBERS, cut=broadcast_cuts),
    Operator(
        "Gelu",
        _gelu_shape,
        lambda node, x: _gelu(x, **parameters(node)),
        FLOATS,
        cut=broadcast_cuts,
    ),
    Operator(
        "PRelu",
        _prelu_shape,
        lambda node, x, slope: np.where(x < 0, x * slope, x),
        NUMBERS,
        cut=broadcast_cuts,
    ),
)
