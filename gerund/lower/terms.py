"""Turns elementwise nodes into an `Expression`, and places the guard's checks in it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from types import MappingProxyType

import numpy as np

from gerund.graph import DType, Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES, INT32
from gerund.lower.expression import CONSTANT, OPERAND, RESULT, Check, Expression, Term, check_for
from gerund.lower.fuse.activations import recognise, small_power, without_dead_terms
from gerund.ops.activations import clip_attributes

_WITHOUT_PARAMETERS = (
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitwiseAnd",
    "BitwiseNot", "BitwiseOr", "BitwiseXor", "Ceil", "Clip", "Cos", "Cosh", "Div", "Equal", "Erf",
    "Exp", "Floor", "Greater", "GreaterOrEqual", "HardSwish", "IsNaN", "Less", "LessOrEqual",
    "Log", "Max", "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "Reciprocal",
    "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Sub",
    "Sum", "Tan", "Tanh", "Where", "Xor",
)  # fmt: skip
_DEFAULTS: Mapping[str, Mapping[str, float | int | str]] = MappingProxyType(
    {op: {} for op in _WITHOUT_PARAMETERS}
    | {
        "BitShift": {"direction": "LEFT"},
        "Cast": {"saturate": 1},
        "Celu": {"alpha": 1.0},
        "Elu": {"alpha": 1.0},
        "Gelu": {"approximate": "none"},
        "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
        "IsInf": {"detect_negative": 1, "detect_positive": 1},
        "LeakyRelu": {"alpha": 0.01},
        "Mod": {"fmod": 0},
        "Selu": {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875},
        "Shrink": {"bias": 0.0, "lambd": 0.5},
        "Swish": {"alpha": 1.0},
        "ThresholdedRelu": {"alpha": 1.0},
    }
)
# Operators whose result is NaN or Inf whenever an argument is. Any other may hide it.
_PASS_ON = frozenset(
    {"Abs", "Add", "Cast", "Ceil", "Div", "Floor", "Mul", "Neg", "Round", "Sqrt", "Sub"}
)
QUANTISERS = ("QuantizeLinear", "DequantizeLinear")


def is_elementwise(node: Node) -> bool:
    """Whether an `Expression` can stand for the node."""
    if node.op_type in QUANTISERS and not node.domain:
        return _is_per_tensor(node)
    return (
        not node.domain
        and node.op_type in _DEFAULTS
        # Before opset 7, operands could be aligned at any axis.
        and "axis" not in node.attrs
        and not (node.op_type == "PRelu" and node.opset < 7)
        and all(value.dtype is not None for value in (*node.inputs, node.output) if value)
    )


def _is_per_tensor(node: Node) -> bool:
    """Whether a quantiser goes between float32 and small integers with a single scale."""
    real, whole = (node.input(0), node.output)[:: 1 if node.op_type == "QuantizeLinear" else -1]
    return (
        real.dtype == node.input(1).dtype == FLOAT32
        and whole.dtype in (np.int8, np.uint8, np.int16, np.uint16)
        and all(value.shape in ((), (1,)) for value in node.inputs[1:] if value)
        and bool(node.input(0).rank)
        and not (node.attrs.get("block_size") or node.attrs.get("precision"))
    )


def _scales_sums(node: Node) -> bool:
    """Whether it multiplies the sums of an integer product, once they are floats."""
    cast = node.input(0).producer
    if node.op_type != "Mul" or cast is None or cast.op_type != "Cast":
        return False
    return cast.input(0).dtype == INT32 and node.output.dtype == FLOAT32


def build_expression(
    nodes: Sequence[Node],
    inputs: list[Value],
    result: Value | None = None,
    *,
    output: Value | None = None,
) -> Expression:
    """What `nodes`, in dependency order, compute. Operands that `inputs` lacks are appended to it.

    For an epilogue, `result` is the producer's output. With no nodes, the expression is just
    that, or else the operand `output`.
    """
    builder = _Builder(inputs)
    if result:
        builder.define(result, builder.add(Term(RESULT, _dtype(result))))
    for node in nodes:
        builder.define(node.output, builder.apply(node))
    output = nodes[-1].output if nodes else result or output
    assert output is not None
    builder.read(output)
    terms, kept = without_dead_terms(builder.terms)
    return _place_checks(terms, [builder.checks[position] for position in kept], check_for(output))


class _Builder:
    def __init__(self, inputs: list[Value]) -> None:
        self.terms: list[Term] = []
        # What the guard would look for in each term.
        self.checks: list[Check] = []
        self._inputs = inputs
        self._positions: dict[Value, int] = {}

    def add(self, term: Term, check: Check = Check.NONE) -> int:
        if power := small_power(self.terms, term):
            base = term.args[0]
            rest = base if power == 2 else self.add(Term("Mul", term.dtype, (base, base)))
            term = Term("Mul", term.dtype, (rest, base))
        self.terms.append(recognise(self.terms, term))
        self.checks.append(check)
        return len(self.terms) - 1

    def define(self, value: Value, position: int) -> None:
        self._positions[value] = position
        self.checks[position] = check_for(value) if value.constant is None else Check.NONE

    def constant(self, number: object, dtype: DType) -> int:
        return self.add(Term(CONSTANT, dtype, literal=np.asarray(number, dtype).tobytes()))

    def read(self, value: Value, *, as_data: bool = False) -> int:
        """A single constant becomes part of the code, unless `as_data`."""
        if value not in self._positions:
            if value.constant is not None and value.constant.size == 1 and not as_data:
                return self.constant(value.constant, _dtype(value))
            if value not in self._inputs:
                self._inputs.append(value)
            operand = Term(OPERAND, _dtype(value), index=self._inputs.index(value))
            self.define(value, self.add(operand))
        return self._positions[value]

    def apply(self, node: Node) -> int:
        op, dtype = node.op_type, _dtype(node.output)
        if op == "Clip":
            return self._clip(node, dtype)
        # Each layer of a quantised model has its own scales. As data, they let layers share code.
        as_data = op in QUANTISERS or _scales_sums(node)
        args = tuple(self.read(value, as_data=as_data) for value in node.inputs if value)
        if op in QUANTISERS:
            return (self._quantise if op == "QuantizeLinear" else self._dequantise)(dtype, *args)
        if op not in ("Min", "Max", "Sum", "Mean"):
            params = tuple((key, node.attrs.get(key, x)) for key, x in _DEFAULTS[op].items())
            return self.add(Term(op, dtype, args, params))
        step = op if op in ("Min", "Max") else "Add"
        total = reduce(lambda left, right: self.add(Term(step, dtype, (left, right))), args)
        if op == "Mean":
            return self.add(Term("Div", dtype, (total, self.constant(len(args), dtype))))
        return total if len(args) > 1 else self._copy(total)

    def _clip(self, node: Node, dtype: DType) -> int:
        position = unclipped = self.read(node.input(0))
        for index, op, attribute in zip((1, 2), ("Max", "Min"), clip_attributes(node), strict=True):
            if bound := node.optional_input(index):
                position = self.add(Term(op, dtype, (position, self.read(bound))))
            elif attribute is not None:
                with np.errstate(over="ignore"):
                    limit = self.constant(attribute, dtype)
                position = self.add(Term(op, dtype, (position, limit)))
        return self._copy(position) if position == unclipped else position

    def _quantise(self, dtype: DType, x: int, scale: int, zero: int | None = None) -> int:
        total = self._real("Round", self._real("Div", x, scale))
        if zero is not None:
            total = self._real("Add", total, self._cast(zero, FLOAT32))
        self.checks[total] = Check.FINITE
        limits = np.iinfo(dtype)
        total = self._real("Max", total, self.constant(limits.min, FLOAT32))
        return self._cast(self._real("Min", total, self.constant(limits.max, FLOAT32)), dtype)

    def _dequantise(self, dtype: DType, x: int, scale: int, zero: int | None = None) -> int:
        total = self._cast(x, dtype)
        if zero is not None:
            total = self._real("Sub", total, self._cast(zero, dtype))
        return self._real("Mul", total, scale)

    def _real(self, op: str, *args: int) -> int:
        return self.add(Term(op, FLOAT32, args))

    def _cast(self, position: int, dtype: DType) -> int:
        return self.add(Term("Cast", dtype, (position,), (("saturate", 1),)))

    def _copy(self, position: int) -> int:
        return self.add(Term("Max", self.terms[position].dtype, (position, position)))


def _place_checks(terms: Sequence[Term], checks: Sequence[Check], stored: Check) -> Expression:
    """Choose the terms that the overflow guard checks.

    Most operators pass a NaN or Inf on, so a check of their result covers their arguments. A term
    needs its own check where the next one could make it finite, as Sigmoid does to Inf.
    """
    hidden: set[int] = set()
    seen_later = {len(terms) - 1} if stored is Check.FINITE else set()
    placed = list(terms)
    for position, term in reversed(list(enumerate(terms))):
        if position in hidden and position not in seen_later:
            placed[position] = replace(term, check=checks[position])
            if checks[position] is Check.FINITE:
                seen_later.add(position)
        for slot, arg in enumerate(term.args):
            passes_on = term.op in _PASS_ON and term.dtype in FLOAT_TYPES
            if not passes_on or (term.op, slot) == ("Div", 1):
                hidden.add(arg)
            elif position in seen_later:
                seen_later.add(arg)
            elif checks[position] is not checks[arg] or term.op == "Neg":
                # The result may be a masked score, whose check allows -inf. That check would miss
                # an infinity that is not allowed in the argument.
                hidden.add(arg)
    return Expression(tuple(placed), stored)


def _dtype(value: Value) -> DType:
    assert value.dtype is not None
    return value.dtype
