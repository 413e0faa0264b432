"""Finds the nodes that the planner evaluates itself, because only shapes go into them."""

import math
from collections.abc import Callable, Sequence

from gerund.graph import Graph, Node, Value, is_static
from gerund.ops import find_operator, needed_inputs
from gerund.ops.core.rules import INDEX_TYPES, static

READS_ONLY_SHAPE = frozenset({"Shape", "Size"})

# Work on larger constants is left to tasks, so that a plan stays small and quick to make.
_LARGEST_CONSTANT_BYTES = 16 * 1024
_MOST_INTEGERS = 64


def planned_nodes(graph: Graph) -> set[Node]:
    """The nodes that the planner computes from shapes. Fusion and layout leave them alone.

    A value that changes with the request's sizes is planned only if it decides a shape, or is a
    few integers that a size program can compute. Masks and positions are left to tasks.
    """
    return _follow_shapes(graph, _suits_size_program)


def shape_only_nodes(graph: Graph) -> set[Node]:
    """The planned nodes, and the tasks into which nothing but they and constants go."""
    return _follow_shapes(graph, lambda node: True)


def _follow_shapes(graph: Graph, may_vary: Callable[[Node], bool]) -> set[Node]:
    nodes = graph.nodes()
    decide_shapes = _deciding_shapes(nodes)
    found: set[Node] = set()
    varying: set[Value | None] = set()

    def is_known(value: Value) -> bool:
        if value.constant is None:
            return value.producer in found
        return value.constant.nbytes <= _LARGEST_CONSTANT_BYTES or value in decide_shapes

    for node in nodes:
        if not _is_plannable(node):
            continue
        if node.op_type in READS_ONLY_SHAPE:
            found.add(node)
            if not is_static(node.input(0).shape):
                varying.add(node.output)
        elif all(is_known(v) for v in node.inputs if v):
            if varying.isdisjoint(node.inputs):
                found.add(node)
            elif decide_shapes.intersection(node.outputs) or may_vary(node):
                found.add(node)
                varying.update(value for value in node.outputs if value)
    return found


def _deciding_shapes(nodes: Sequence[Node]) -> set[Value]:
    """The values that shape rules need, with all that goes into them unless data does."""
    free_of_data: set[Node | None] = set()
    for node in filter(_is_plannable, nodes):
        sources = (v.producer for v in node.inputs if v and v.constant is None)
        if node.op_type in READS_ONLY_SHAPE or free_of_data.issuperset(sources):
            free_of_data.add(node)
    values = {value for node in nodes for value in needed_inputs(node)}
    for node in reversed(nodes):
        is_arithmetic = node in free_of_data and node.op_type not in READS_ONLY_SHAPE
        if is_arithmetic and values.intersection(node.outputs):
            values.update(value for value in node.inputs if value)
    return values


def _is_plannable(node: Node) -> bool:
    operator = find_operator(node)
    return operator is not None and operator.pure and not node.touches_objects


def _suits_size_program(node: Node) -> bool:
    operator = find_operator(node)
    if not (operator and operator.symbolic):
        return False
    # A size that picks from a table would cost a plan for each entry.
    if node.op_type in ("Gather", "Slice") and node.input(0).constant is not None:
        return False
    return all(_is_few_integers(value) for value in (*node.inputs, *node.outputs) if value)


def _is_few_integers(value: Value) -> bool:
    if value.dtype not in INDEX_TYPES or not is_static(value.shape):
        return False
    return math.prod(static(value.shape or ())) <= _MOST_INTEGERS
