"""Which values are session variables, whose content changes while a graph runs."""

from collections.abc import Iterable

from gerund.graph.ir import Node, Value

# The variable that holds the index of the device, or rank, on which a graph runs.
DEVICE_INDEX = "gerund.device_index"


def variable_names(nodes: Iterable[Node]) -> dict[Value, str]:
    """The variable that each output of a Variable or Assign is; the nodes are in order."""
    names: dict[Value, str] = {}
    for node in nodes:
        if node.op_type == "Variable":
            names[node.output] = node.attrs["variable"]
        elif node.op_type == "Assign":
            names[node.output] = names[node.input(0)]
    return names
