"""Turns an `Expression` into CUDA C. No text from a model reaches the source, only numbers."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np

from gerund.graph import DType
from gerund.graph.dtypes import BFLOAT16, BOOL, FLOAT32, FLOAT64, FLOAT_TYPES, HALF_TYPES
from gerund.lower.expression import CONSTANT, OPERAND, RESULT, Check, Expression, Term

# The prelude's name for each element type.
C_TYPES: Mapping[DType, str] = MappingProxyType(
    {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in map(np.dtype, "bBhHiIlLefd")}
    | {BOOL: "bool", BFLOAT16: "bf16"}
)

_LIBRARY = (
    "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "Log", "Sin", "Sinh",
    "Sqrt", "Tan", "Tanh",
)  # fmt: skip
_INFIX = MappingProxyType({
    "And": "&", "Or": "|", "Xor": "^", "BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^",
    "Equal": "==", "Greater": ">", "GreaterOrEqual": ">=", "Less": "<", "LessOrEqual": "<=",
})  # fmt: skip
# Numbers are the arguments, T is the type that holds the result, and other names are attributes.
_ANY_TYPE = MappingProxyType({
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    "Not": "!{0}", "BitwiseNot": "~{0}", "Where": "{0} ? {1} : {2}", "IsNaN": "{0} != {0}",
    "IsInf": "({0} == -INF && {detect_negative}) || ({0} == INF && {detect_positive})",
    "Max": "greatest({0}, {1})", "Min": "least({0}, {1})", "Relu": "{0} < 0 ? 0 : {0}",
    "PRelu": "{0} < 0 ? {0} * {1} : {0}", "Sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0} == 0 ? 0 : {0}",
})  # fmt: skip
# Signed overflow is undefined in C, so integers wrap around as unsigned ones.
_INTEGER = MappingProxyType({
    **_ANY_TYPE,
    "Add": "(u64){0} + (u64){1}", "Sub": "(u64){0} - (u64){1}", "Mul": "(u64){0} * (u64){1}",
    "Neg": "0 - (u64){0}", "Abs": "{0} < 0 ? 0 - (u64){0} : (u64){0}",
    "Div": "quotient({0}, {1}, a.status)",
    "Mod": "{fmod} ? modulo({0}, {1}, a.status) : floored(modulo({0}, {1}, a.status), {1})",
    "BitShift LEFT": "(u64){1} < 8 * sizeof({T}) ? (u64){0} << {1} : 0",
    "BitShift RIGHT": "(u64){1} < 8 * sizeof({T}) ? {0} >> {1} : {0} < 0 ? -1 : 0",
})  # fmt: skip
_REAL = MappingProxyType({
    **_ANY_TYPE,
    **{op: f"{op.lower()}({{0}})" for op in (*_LIBRARY, "Ceil", "Erf", "Floor")},
    "Add": "{0} + {1}", "Sub": "{0} - {1}", "Mul": "{0} * {1}", "Div": "{0} / {1}",
    "Neg": "-{0}", "Abs": "fabs({0})", "Round": "rint({0})", "Reciprocal": "1 / {0}",
    "Mod": "{fmod} ? fmod({0}, {1}) : copysign(floored(fmod({0}, {1}), {1}), {1})",
    "Pow": "pow({0}, ({T}){1})", "Sigmoid": "sigmoid({0})", "Softplus": "softplus({0})",
    "Gelu none": "gelu({0})", "Gelu tanh": "gelu_tanh({0})", "Mish": "{0} * tanh(softplus({0}))",
    "Elu": "{0} < 0 ? {alpha} * expm1({0}) : {0}",
    "Celu": "{0} < 0 ? {alpha} * expm1({0} / {alpha}) : {0}",
    "Selu": "{gamma} * ({0} < 0 ? {alpha} * expm1({0}) : {0})",
    "HardSigmoid": "unit_clip({0} * {alpha} + {beta})",
    "HardSwish": "{0} * unit_clip({0} / 6 + ({T})0.5)",
    "LeakyRelu": "{0} < 0 ? {0} * {alpha} : {0}", "Softsign": "{0} / (fabs({0}) + 1)",
    "Shrink": "{0} < -{lambd} ? {0} + {bias} : {0} > {lambd} ? {0} - {bias} : 0",
    "Swish": "{0} * sigmoid({0} * {alpha})", "ThresholdedRelu": "{0} > {alpha} ? {0} : 0",
})  # fmt: skip


def supports_expression(expression: Expression) -> bool:
    return all(
        term.dtype in C_TYPES
        and (term.op in (OPERAND, CONSTANT, RESULT, "Cast") or _template(term) is not None)
        for term in expression.terms
    )


def emit_expression(expression: Expression, operand: Callable[[int], str], result: str = "") -> str:
    """C for the unrounded value, which sets `bad` as the guard would for the stored one.

    `operand` gives C for an element of an input, as it is stored, by the input's position.
    """
    lines = []
    for number, term in enumerate(expression.terms):
        if term.op == OPERAND:
            code = f"widen({operand(term.index)})"
        elif term.op == RESULT:
            code = result
        elif term.op == CONSTANT:
            code = literal(term.constant, term.dtype)
        else:
            code = _apply(term, expression)
        lines.append(f"const {held(term.dtype)} t{number} = ({held(term.dtype)})({code});")
        lines.append(check(f"t{number}", term.check))
    last = f"t{len(expression.terms) - 1}"
    lines.append(check(f"widen({narrow(last, expression.dtype)})", expression.stored))
    return "[&] {\n    " + "\n    ".join(filter(None, lines)) + f"\n    return {last};\n  }}()"


def held(dtype: DType) -> str:
    """The C type in which such an element is computed."""
    return C_TYPES[FLOAT32 if dtype in HALF_TYPES else dtype]


def narrow(code: str, dtype: DType) -> str:
    """C for a value as it is stored."""
    return f"to_{C_TYPES[dtype]}({code})" if dtype in HALF_TYPES else f"({C_TYPES[dtype]})({code})"


def element(pointer: int, dtype: DType, offset: str) -> str:
    """C for an element of one of the kernel's buffers."""
    return f"(({C_TYPES[dtype]}*)a.p[{pointer}])[{offset}]"


def check(code: str, kind: Check) -> str:
    if kind is Check.NONE:
        return ""
    return f"bad |= !is_finite({code});" if kind is Check.FINITE else f"bad |= !({code} < INF);"


def literal(number: float, dtype: DType) -> str:
    if dtype == FLOAT64:
        return f"__longlong_as_double({np.float64(number).view(np.uint64):#x}ull)"
    if dtype in FLOAT_TYPES:
        return f"__int_as_float({np.float32(number).view(np.uint32):#x}u)"
    return f"({C_TYPES[dtype]}){int(number) % 2**64}ull"


def _template(term: Term) -> str | None:
    words = (value for _, value in term.params if isinstance(value, str))
    return (_REAL if term.dtype in FLOAT_TYPES else _INTEGER).get(" ".join((term.op, *words)))


def _apply(term: Term, expression: Expression) -> str:
    arguments = [f"t{number}" for number in term.args]
    if term.op == "Cast":
        (x,), dtype = arguments, term.dtype
        if dtype in HALF_TYPES:
            return f"widen({narrow(x, dtype)})"
        # Through a type that holds them all, so that values out of range wrap as in numpy.
        is_real = expression.terms[term.args[0]].dtype in FLOAT_TYPES
        return f"(i64){x}" if is_real and dtype.kind in "iu" and dtype.itemsize < 8 else x
    numbers = {key: value for key, value in term.params if not isinstance(value, str)}
    if term.op in ("Mod", "IsInf"):
        attributes = {key: str(int(bool(value))) for key, value in numbers.items()}
    else:
        attributes = {key: literal(value, term.dtype) for key, value in numbers.items()}
    template = _template(term)
    assert template is not None
    return template.format(*arguments, T=held(term.dtype), **attributes)
