"""Lets dumps show the weights of a GroupQueryAttention, for which the model has no tensor."""

from gerund.graph import Node, Value
from gerund.graph.expansions import WRITTEN_AS
from gerund.ops.grouped_attention import Settings

_GROUPED = "GroupQueryAttention"
# The value of `qk_output` that puts the softmax in the fourth output.
_AFTER_SOFTMAX = 2


def weights_nodes(node: Node) -> list[Node]:
    """For such a node, one that is in no graph and passes for the Softmax inside it."""
    if node.op_type != _GROUPED or any(node.outputs[3:]) or Settings.of(node).evicts:
        return []
    weights = Value(f"{node.name}/weights", node.output.dtype)
    weights.producer = Node(
        _GROUPED,
        f"{node.name}/Softmax",
        node.inputs,
        [None, None, None, weights],
        node.attrs | {"qk_output": _AFTER_SOFTMAX, WRITTEN_AS: "Softmax"},
        opset=node.opset,
        domain=node.domain,
    )
    return [weights.producer]


def is_weights_node(node: Node) -> bool:
    return node.op_type == _GROUPED and node.attrs.get(WRITTEN_AS) == "Softmax"
