"""Finds the key/value caches that attention can append to where they lie."""

from gerund.graph import Graph, Node, Value
from gerund.lower.forms import CachedAttention
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import find_operator


def can_append(graph: Graph, node: Node) -> bool:
    """Whether each output that the operator `extends` may share the memory of its input.

    A buffer with spare capacity is not dense, so no other node may read the input's elements.
    """
    operator = find_operator(node)
    if operator is None or not operator.extends:
        return False
    for output, index in operator.extends:
        past = node.optional_input(index)
        if not past or output >= len(node.outputs) or not node.outputs[output]:
            return False
        readers = [use for use in past.uses if use[0].op_type not in READS_ONLY_SHAPE]
        if past not in graph.inputs or past.rank != 4 or readers != [(node, index)]:
            return False
    return True


def pasts_of(graph: Graph) -> dict[Value, Value]:
    """For each `present` of a lowered graph that grows in place, the `past` that it extends."""
    return {
        present: past
        for node in graph.nodes()
        if isinstance(node.form, CachedAttention)
        for present, past in zip(node.outputs[1:3], node.inputs[3:5], strict=True)
        if present and past
    }
