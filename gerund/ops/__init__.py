"""Operators: a file per family, and the functions that apply their rules to nodes."""

from gerund.ops.evaluation import evaluate, evaluate_graph
from gerund.ops.inference import infer_node, infer_types, needed_inputs, output_shapes
from gerund.ops.operator import Operand, Operator
from gerund.ops.registry import OPERATORS, effective_type, find_operator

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
