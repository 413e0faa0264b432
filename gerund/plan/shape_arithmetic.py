"""Evaluates the nodes that the planner runs itself, on contents that may be traced."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, DType, Node, NotStatic, Value
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT32, INT64, LARGEST_WHOLE_FLOAT
from gerund.graph.traced import is_traced
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import Operand, evaluate, find_operator
from gerund.ops.core.evaluation import OPERAND_ERRORS
from gerund.plan.binder import Binder, Tensor

# A tensor of these types can hold traced integers of up to this magnitude.
_EXACT = {INT64: None, INT32: 2**31 - 1, FLOAT32: LARGEST_WHOLE_FLOAT, FLOAT64: LARGEST_WHOLE_FLOAT}


def evaluate_planned(
    node: Node, inputs: Sequence[Tensor | None], binder: Binder
) -> list[tuple[Value, Array]]:
    """Each output with its contents. What cannot be traced is pinned, and run in numpy."""
    operator = find_operator(node)
    assert operator
    if node.op_type in READS_ONLY_SHAPE:
        return [(node.output, cast(Array, _trace(node, inputs)))]
    if not operator.data_dependent:
        # Applies the node's checks, and refuses a result that is past the memory limit.
        shape = binder.fit(node, inputs)[0][0]
        if operator.view and len(node.outputs) == 1:
            source = cast(Array, cast(Tensor, inputs[0]).data)
            return [(node.output, source.reshape(tuple(map(int, shape or ()))))]
    if any(t and t.has_traced_data for t in inputs) and (data := _trace(node, inputs)) is not None:
        return [(node.output, data)]
    results = evaluate(node, [t and t.with_pinned_data().data for t in inputs])
    return [(v, cast(Array, result)) for v, result in zip(node.outputs, results, strict=True) if v]


def _trace(node: Node, inputs: Sequence[Tensor | None]) -> Array | None:
    operator = find_operator(node)
    if not (operator and operator.symbolic and len(node.outputs) == 1):
        return None
    dtype = cast(DType, node.output.dtype)
    if node.op_type == "Cast" and dtype in _EXACT:
        # Exporters count positions with a Range of floats.
        data = cast(Array, cast(Tensor, inputs[0]).data)
    else:
        operands = [t and Operand(t.shape, t.data) for t in inputs]
        try:
            data = np.asarray(operator.symbolic(node, *operands), object)
        except (NotStatic, GerundError, *OPERAND_ERRORS):
            return None
    largest = _EXACT.get(dtype)
    if largest and any(abs(number) > largest for number in data.flat):
        return None
    # A truth value becomes a guard.
    return data if dtype in _EXACT and any(map(is_traced, data.flat)) else data.astype(dtype)
