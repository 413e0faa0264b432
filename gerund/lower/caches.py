"""Finds the key/value caches that attention can append to where they lie."""

import numpy as np

from gerund.graph import Graph, Node, Value
from gerund.graph.dtypes import INT64
from gerund.lower.forms import CachedAttention
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import find_operator, infer_node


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


def joins_a_cache(graph: Graph, node: Node) -> bool:
    """Whether the node appends positions to an input of the graph, to make an output of it."""
    return (
        (node.domain, node.op_type, len(node.inputs)) == ("", "Concat", 2)
        and node.attrs.get("axis") in (2, -2)
        and graph.is_output(node.output)
        and can_append(graph, node)
    )


def derive_cache_shapes(graph: Graph) -> None:
    """Work out the shape of each Concat that `joins_a_cache` from the shapes of its inputs.

    A mask that is cut to that shape can then be an input of a fusion that holds the Concat.
    """
    for node in graph.nodes():
        if joins_a_cache(graph, node):
            _derive_shape(graph, node)


def _derive_shape(graph: Graph, concat: Node) -> None:
    def add(op_type: str, *inputs: Value | list[int]) -> Value:
        name = graph.fresh_name(f"{concat.name}/{op_type}")
        values = [
            x if isinstance(x, Value) else graph.new_constant(name, np.array(x, INT64))
            for x in inputs
        ]
        node = graph.add(Node(op_type, name, values, [Value(graph.fresh_name(name))]))
        infer_node(node)
        return node.output

    readers = [node for node in concat.output.consumers if node.op_type == "Shape"]
    if not readers:
        return
    growth = add("Mul", add("Shape", concat.input(1)), [0, 0, 1, 0])
    shape = add("Add", add("Shape", concat.input(0)), growth)
    for reader in readers:
        axes = np.arange(4)[reader.attrs.get("start", 0) : reader.attrs.get("end")]
        graph.remove(reader)
        inputs = shape, graph.new_constant(reader.name, axes)
        graph.add(Node("Gather", reader.name, inputs, reader.outputs))


def pasts_of(graph: Graph) -> dict[Value, Value]:
    """For each `present` of a lowered graph that grows in place, the `past` that it extends."""
    return {
        present: past
        for node in graph.nodes()
        if isinstance(node.form, CachedAttention)
        for present, past in zip(node.outputs[1:3], node.inputs[3:5], strict=True)
        if present and past
    }
