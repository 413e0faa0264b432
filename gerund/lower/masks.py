"""Finds the values in which -inf is deliberate: masks and masked scores before a Softmax."""

import numpy as np

from gerund.graph import Array, Graph, Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT_TYPES
from gerund.lower.fillers import mark_fillers, written_numbers
from gerund.lower.missing_values import mark_missing_values
from gerund.lower.planned import READS_ONLY_SHAPE

# What a mask may go through on its way, be it as a number or as a condition.
_CARRIERS = frozenset({
    "Add", "And", "Cast", "CastLike", "Clip", "Concat", "Div", "Dropout", "Equal", "Expand",
    "Flatten", "Gather", "GatherND", "Greater", "GreaterOrEqual", "Identity", "IsInf", "Less",
    "LessOrEqual", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pad", "ReduceMax", "ReduceMin",
    "ReduceSum", "Reshape", "ScatterND", "Slice", "Split", "Squeeze", "Sub", "Sum", "Tile",
    "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
# The operators that a mask is meant for, with the input that takes it.
_DESTINATIONS = frozenset(
    {("Softmax", 0), ("LogSoftmax", 0), ("Attention", 3), ("GroupQueryAttention", 10)}
)
# Exporters write masks with -inf, a type's lowest number, -1e9 or -1e4.
_SMALLEST_MASK_MAGNITUDE = 9984.0


def mark_masks(graph: Graph) -> None:
    """Set `Value.masked` and `Value.cleaned` throughout an unfused, typed graph and its subgraphs.

    A value is masked if all its uses lead into a Softmax and a mask went into it. Scores that no
    mask has touched yet are not, so their overflow is still caught.
    """
    nodes = graph.nodes()
    bound = _bound_for_softmax(graph)
    touched = {value for value in bound if _may_start_mask(value)}
    for node in nodes:
        if node.op_type in _CARRIERS and not touched.isdisjoint(node.inputs):
            touched.update(value for value in node.outputs if value and value in bound)
        for subgraph in node.subgraphs:
            mark_masks(subgraph)
    for value in touched:
        value.masked = value.dtype in FLOAT_TYPES
    for node in nodes:
        if node.op_type == "Softmax" and node.input(0).masked:
            for value in _until_cleaned(graph, node.output):
                value.cleaned = True
    mark_fillers(graph)
    mark_missing_values(graph)


def _until_cleaned(graph: Graph, weights: Value) -> list[Value]:
    """The weights and their casts, if their only use is `Where(IsNaN(weights), other, weights)`."""
    chain = [weights]
    while not graph.is_output(weights := chain[-1]):
        users = weights.consumers
        if len(users) == 1 and users[0].op_type in ("Cast", "Identity"):
            chain.append(users[0].output)
            continue
        tests = [node.output for node in users if node.op_type == "IsNaN"]
        if tests and all(
            node.op_type == "IsNaN"
            or (node.op_type == "Where" and index == 2 and node.inputs[0] in tests)
            for node, index in weights.uses
        ):
            return chain
        break
    return []


def _bound_for_softmax(graph: Graph) -> set[Value]:
    bound: set[Value] = set()
    inner: dict[Graph, set[Value]] = {}

    def leads_there(node: Node, index: int) -> bool:
        if (node.op_type, index) in _DESTINATIONS:
            return True
        if index >= len(node.inputs) - node.attrs.get("captures", 0):
            twins = ((g, g.inputs[index - len(node.inputs)]) for g in node.subgraphs)
            return all(v in inner[g] or not (v.uses or g.is_output(v)) for g, v in twins)
        return node.op_type in _CARRIERS and all(v in bound for v in node.outputs if v)

    def visit(value: Value) -> None:
        uses = [use for use in value.uses if use[0].op_type not in READS_ONLY_SHAPE]
        if uses and not graph.is_output(value) and all(leads_there(*use) for use in uses):
            bound.add(value)

    for node in reversed(graph.nodes()):
        inner.update((subgraph, _bound_for_softmax(subgraph)) for subgraph in node.subgraphs)
        for output in filter(None, node.outputs):
            visit(output)
    for value in graph.values():
        if value.producer is None:
            visit(value)
    return bound


def _may_start_mask(value: Value) -> bool:
    node = value.producer
    if value.dtype not in FLOAT_TYPES:
        return False
    if node is None:
        return value.constant is None or _holds_huge_number(value.constant)
    if (numbers := written_numbers(node)) is not None:
        return _holds_huge_number(numbers)
    return node.op_type == "Log"


def _holds_huge_number(array: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.abs(np.asarray(array, FLOAT32)) >= _SMALLEST_MASK_MAGNITUDE).any())
