"""Evaluates the nodes that the planner runs itself, on contents that may be traced."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import add, eq, ge, gt, le, lt, mod, mul, neg, pos, sub
from types import MappingProxyType
from typing import Any, cast

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, DType, Node, NotStatic, Value
from gerund.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, LARGEST_WHOLE_FLOAT
from gerund.graph.traced import is_traced, least, most
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import Operand, evaluate, find_operator
from gerund.ops.core.evaluation import OPERAND_ERRORS
from gerund.plan.binder import Binder, Tensor
from gerund.plan.tasks import Sizes

# A tensor of these types can hold traced integers of up to this magnitude.
_EXACT = MappingProxyType(
    {INT64: None, INT32: 2**31 - 1, FLOAT32: LARGEST_WHOLE_FLOAT, FLOAT64: LARGEST_WHOLE_FLOAT}
)
# Operators that make whole numbers or truths of whole numbers, whatever type holds them. Exporters
# do much of their arithmetic on sizes in floats.
_ELEMENTWISE: Mapping[str, Callable[..., Any]] = MappingProxyType({
    "Add": add, "Sub": sub, "Mul": mul, "Neg": neg, "Abs": abs, "Max": most, "Min": least,
    "Less": lt, "LessOrEqual": le, "Greater": gt, "GreaterOrEqual": ge, "Equal": eq,
    "Cast": pos, "Floor": pos, "Ceil": pos, "Mod": mod,
})  # fmt: skip
_TOTALS: Mapping[str, Callable[..., Any]] = MappingProxyType(
    {"ReduceProd": math.prod, "ReduceSum": sum}
)


def evaluate_planned(
    node: Node, inputs: Sequence[Tensor | None], binder: Binder
) -> list[tuple[Value, Array]]:
    """Each output with its contents. What cannot be traced is pinned, and run in numpy."""
    operator = find_operator(node)
    assert operator
    if node.op_type in READS_ONLY_SHAPE:
        return [(node.output, cast(Array, _trace(node, inputs, ())))]
    if not operator.data_dependent:
        # Applies the node's checks, and refuses a result that is past the memory limit.
        shape = binder.fit(node, inputs)[0][0] or ()
        if operator.view and len(node.outputs) == 1:
            source = cast(Array, cast(Tensor, inputs[0]).data)
            return [(node.output, source.reshape(tuple(map(int, shape))))]
        may_trace = len(node.outputs) == 1 and any(t and t.has_traced_data for t in inputs)
        if may_trace and (data := _trace(node, inputs, shape)) is not None:
            return [(node.output, data)]
    results = evaluate(node, [t and t.with_pinned_data().data for t in inputs])
    return [(v, cast(Array, result)) for v, result in zip(node.outputs, results, strict=True) if v]


def _trace(node: Node, inputs: Sequence[Tensor | None], shape: Sizes) -> Array | None:
    dtype = cast(DType, node.output.dtype)
    if dtype not in _EXACT and dtype != BOOL:
        return None
    try:
        data = np.asarray(_compute(node, inputs, shape), object)
    except (NotStatic, GerundError, *OPERAND_ERRORS):
        return None
    largest = _EXACT.get(dtype)
    if largest and any(abs(number) > largest for number in data.flat):
        return None
    if dtype != BOOL and any(map(is_traced, data.flat)):
        return data
    # Each truth becomes a guard.
    return data.astype(dtype)


def _compute(node: Node, inputs: Sequence[Tensor | None], shape: Sizes) -> Any:
    kind = "" if node.domain else node.op_type
    if kind in _ELEMENTWISE and not node.attrs.get("fmod"):
        function = np.frompyfunc(_ELEMENTWISE[kind], len(inputs), 1)
        return function(*map(_whole_numbers, inputs))
    if kind in _TOTALS and math.prod(shape) == 1:
        return np.array(_TOTALS[kind](_whole_numbers(inputs[0]).flat), object).reshape(shape)
    operator = find_operator(node)
    if operator is None or operator.symbolic is None:
        raise NotStatic
    return operator.symbolic(node, *(t and Operand(t.shape, t.data) for t in inputs))


def _whole_numbers(tensor: Tensor | None) -> Array:
    assert tensor and tensor.data is not None
    data = tensor.data
    if tensor.has_traced_data:
        return data
    if data.dtype not in _EXACT or not all(float(number).is_integer() for number in data.flat):
        raise NotStatic
    return np.asarray(np.frompyfunc(int, 1, 1)(data), object)
