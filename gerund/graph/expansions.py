"""How a node remembers the operator of the model's file that was expanded into it."""

from gerund.graph.ir import Node

# The attribute of the one node that takes over the expanded node's name and first output.
WRITTEN_AS = "written_as"


def written_type(node: Node) -> str:
    """The type by which the model's file knows the node, and so dumps do."""
    return str(node.attrs.get(WRITTEN_AS, node.op_type))
