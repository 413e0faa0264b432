"""Splits a graph, once, wherever a shape depends on data."""

from dataclasses import dataclass, field

from gerund.graph import Graph, Node, Value
from gerund.graph.effects import variable_names
from gerund.lower.planned import READS_ONLY_SHAPE, planned_nodes
from gerund.ops import find_operator, needed_inputs


@dataclass(eq=False, slots=True)
class Segment:
    """Nodes whose shapes all follow from the shapes of `inputs` and the values of `keys`."""

    nodes: list[Node] = field(default_factory=list)
    # The nodes that the planner evaluates itself.
    planned: set[Node] = field(default_factory=set)
    inputs: list[Value] = field(default_factory=list)
    keys: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    # The name of the variable that each such value is.
    variables: dict[Value, str] = field(default_factory=dict)


def split(graph: Graph) -> list[Segment | Node]:
    """The graph's stages in order. A lone node has strings, or shapes that only running tells."""
    planned, variables = planned_nodes(graph), variable_names(graph.nodes())
    stages: list[Segment | Node] = []
    segment: Segment | None = None
    # Values and variables whose contents exist only once the current segment has run.
    pending: set[Value | str] = set()
    for node in graph.nodes():
        if node.op_type == "Variable":
            continue
        if node not in planned and _is_dynamic(node):
            stages.append(node)
            segment = None
            continue
        if segment is None or any(variables.get(v, v) in pending for v in needed_inputs(node)):
            segment, pending = Segment(variables=variables), set()
            stages.append(segment)
        segment.nodes.append(node)
        if node in planned:
            segment.planned.add(node)
        else:
            pending.update(variables.get(value, value) for value in node.outputs if value)
    for stage in stages:
        if isinstance(stage, Segment):
            _find_boundary(graph, stage)
    return stages


def _is_dynamic(node: Node) -> bool:
    operator = find_operator(node)
    return not node.body and (operator is None or operator.data_dependent or node.touches_objects)


def _find_boundary(graph: Graph, segment: Segment) -> None:
    members = set(segment.nodes)

    def from_outside(values: list[Value | None] | list[Value]) -> list[Value]:
        return [v for v in values if v and v.constant is None and v.producer not in members]

    for node in segment.nodes:
        segment.inputs += from_outside(node.inputs)
        evaluated = node in segment.planned and node.op_type not in READS_ONLY_SHAPE
        segment.keys += from_outside(node.inputs if evaluated else needed_inputs(node))
        segment.outputs += [
            value
            for value in node.outputs
            if value and (graph.is_output(value) or not members.issuperset(value.consumers))
        ]
    segment.inputs = list(dict.fromkeys(segment.inputs))
    segment.keys = list(dict.fromkeys(segment.keys))
