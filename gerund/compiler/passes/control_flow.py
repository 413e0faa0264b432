"""Replaces an If whose condition is constant by its branch, and trims what subgraphs capture."""

from functools import partial

from gerund.graph import Node
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops.core.control import is_control_flow


def _simplify(rewriter: Rewriter, node: Node) -> bool:
    return is_control_flow(node) and (
        _take_branch(rewriter, node) or _trim_captures(rewriter, node)
    )


def _take_branch(rewriter: Rewriter, node: Node) -> bool:
    condition = node.input(0).constant if node.op_type == "If" else None
    if condition is None or condition.size != 1:
        return False
    branch = node.attrs["then_branch" if condition.item() else "else_branch"]
    rewriter.inline(node, branch, node.inputs[1:])
    return True


def _trim_captures(rewriter: Rewriter, node: Node) -> bool:
    """Drop the captured outer values that no subgraph reads, and move constant ones inside."""
    inputs = list(node.inputs)
    # Counted from the end, where captures lie in both the node and its subgraphs.
    for position in range(-node.attrs.get("captures", 0), 0):
        constant = node.input(len(node.inputs) + position).constant
        inner = [(graph, graph.inputs[position]) for graph in node.subgraphs]
        if constant is None and any(v.uses or graph.is_output(v) for graph, v in inner):
            continue
        for graph, value in inner:
            del graph.inputs[position]
            if constant is not None:
                value.constant, value.shape = constant, constant.shape
        del inputs[position]
        node.attrs["captures"] -= 1
    if len(inputs) == len(node.inputs):
        return False
    rewriter.rewire(node, inputs)
    return True


CONTROL_FLOW = Pass("control_flow", lambda rewriter: partial(_simplify, rewriter))
