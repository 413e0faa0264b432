"""Which values are session variables, whose content changes while a graph runs."""

from gerund.graph.ir import Value


def variable_name(value: Value) -> str | None:
    """The variable that the value refers to: it comes from a Variable, or an Assign to one."""
    node = value.producer
    while node and node.op_type == "Assign" and (target := node.optional_input(0)):
        node = target.producer
    return node.attrs.get("variable") if node and node.op_type == "Variable" else None
