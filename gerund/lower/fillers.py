"""Finds infinities that a model writes on purpose, as padding or to rule an element out."""

import numpy as np

from gerund.graph import Array, Graph, Node, Value
from gerund.graph.dtypes import FLOAT_TYPES

# An infinity passes through these as it is.
_MOVERS = frozenset({
    "Add", "Cast", "CastLike", "Concat", "Dropout", "Expand", "Flatten", "Gather",
    "GatherElements", "GatherND", "Identity", "Pad", "Reshape", "ScatterElements", "ScatterND",
    "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
# (operator, input) pairs that may be given scores of which some are already -inf.
_RESCALERS = frozenset({("Div", 0), ("LogSoftmax", 0), ("Mul", 0), ("Mul", 1), ("Sub", 0)})


def mark_fillers(graph: Graph) -> None:
    """Mark fillers, constants of only infinities and zeros, and the values they are copied into.

    A weight that holds an infinity among other numbers is no filler, and trips the guard.
    """
    low: set[Value] = set()
    high: set[Value] = set()
    for value in graph.values():
        if (numbers := _literal(value)) is not None and _is_filler(numbers):
            (high if numbers.max() > 0 else low).add(value)
    for value in graph.inputs:
        uses = {(node.op_type, index) for node, index in value.uses}
        if uses in ({("Clip", 1)}, {("Clip", 2)}) and not graph.is_output(value):
            (low if ("Clip", 1) in uses else high).add(value)
    for node in graph.nodes():
        outputs = [value for value in node.outputs if value and value.dtype in FLOAT_TYPES]
        for index, read in enumerate(node.inputs):
            if node.op_type in _MOVERS:
                low.update(outputs if read in low else ())
                high.update(outputs if read in high else ())
            elif read in low and (node.op_type, index) in _RESCALERS and _literal(read) is None:
                low.update(outputs)
        if node.op_type == "LogSoftmax" and node.input(0).masked:
            low.update(outputs)
    for value in low | high:
        if value.dtype in FLOAT_TYPES:
            value.masked, value.cleaned = True, value.cleaned or value in high


def written_numbers(node: Node) -> Array | None:
    """What a Constant or ConstantOfShape fills its output with."""
    if node.op_type in ("Constant", "ConstantOfShape"):
        return np.asarray(node.attrs.get("value", node.attrs.get("value_float", 0)))
    return None


def _literal(value: Value) -> Array | None:
    return written_numbers(value.producer) if value.producer else value.constant


def _is_filler(numbers: Array) -> bool:
    if numbers.dtype not in FLOAT_TYPES or not numbers.size:
        return False
    # One element rules out nearly every weight, so the rest is never read from the file.
    if 0 < abs(numbers.flat[0]) < np.inf:
        return False
    infinite = np.isinf(numbers)
    return bool(infinite.any() and (infinite | (numbers == 0)).all())
