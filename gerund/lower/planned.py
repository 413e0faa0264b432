"""Finds the nodes that the planner evaluates itself, because only shapes go into them."""

from gerund.graph import Graph, Node, Value
from gerund.ops import find_operator, needed_inputs

READS_ONLY_SHAPE = frozenset({"Shape", "Size"})

# Work on larger constants is left to tasks, so that a plan stays small and quick to make.
_LARGEST_CONSTANT_BYTES = 16 * 1024


def planned_nodes(graph: Graph) -> set[Node]:
    """They cost no task, so fusion and layout must leave them alone."""
    nodes = graph.nodes()
    decide_shapes = {value for node in nodes for value in needed_inputs(node)}
    for node in reversed(nodes):
        if node.op_type not in READS_ONLY_SHAPE and decide_shapes.intersection(node.outputs):
            decide_shapes.update(value for value in node.inputs if value)

    planned: set[Node] = set()

    def is_known(value: Value) -> bool:
        if value.constant is None:
            return value.producer in planned
        return value.constant.nbytes <= _LARGEST_CONSTANT_BYTES or value in decide_shapes

    for node in nodes:
        operator = find_operator(node)
        if operator is None or not operator.pure or node.touches_objects:
            continue
        if node.op_type in READS_ONLY_SHAPE or all(is_known(v) for v in node.inputs if v):
            planned.add(node)
    return planned
