"""Operators, in a file for each family. `core` has the machinery that they share."""

from gerund.ops.core.evaluation import evaluate, evaluate_graph
from gerund.ops.core.inference import infer_node, infer_types, needed_inputs, output_shapes
from gerund.ops.core.operator import Operand, Operator
from gerund.ops.core.registry import OPERATORS, effective_type, find_operator

__all__ = [
    "OPERATORS",
    "Operand",
    "Operator",
    "effective_type",
    "evaluate",
    "evaluate_graph",
    "find_operator",
    "infer_node",
    "infer_types",
    "needed_inputs",
    "output_shapes",
]
