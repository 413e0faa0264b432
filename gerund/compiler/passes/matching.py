"""Questions that several passes ask."""

from typing import Any

from gerund.graph import Node, Value
from gerund.graph.rewriter import Rewriter
from gerund.ops import effective_type, find_operator, infer_node


def kind(node: Node | None) -> str | None:
    """The node's operator, if it is of the standard domain."""
    return None if node is None or node.domain else effective_type(node)


def is_pure(node: Node) -> bool:
    """Whether the same inputs are known to give the same outputs, and nothing else happens."""
    operator = find_operator(node)
    return operator is not None and operator.pure


def is_used(rewriter: Rewriter, value: Value | None) -> bool:
    return value is not None and (bool(value.uses) or rewriter.graph.is_output(value))


def add_before(
    rewriter: Rewriter, node: Node, op_type: str, /, *inputs: Value | None, **attrs: Any
) -> Value:
    """A typed step towards what will replace `node`, and named after it."""
    name = rewriter.graph.fresh_name(f"{node.name}/{op_type}")
    step = rewriter.graph.add(Node(op_type, name, inputs, [Value(name)], attrs))
    infer_node(step)
    return step.output


def forward(rewriter: Rewriter, node: Node, source: Value) -> bool:
    """Remove a node whose output equals `source`, unless that would move a variable's read."""
    if rewriter.assigns_to(source):
        return False
    rewriter.bypass(node, source)
    return True
