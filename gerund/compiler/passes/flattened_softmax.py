"""Takes away the Flatten and Reshape that onnx's version converter puts around each Softmax.

Between them, the Softmax of an attention cannot be fused with its products.
"""

from functools import partial

from gerund.compiler.passes.matching import kind
from gerund.graph import Node
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter


def _unflatten(rewriter: Rewriter, node: Node) -> bool:
    softmax = node.input(0).producer if kind(node) == "Reshape" else None
    if softmax is None or (op_type := kind(softmax)) not in ("Softmax", "LogSoftmax"):
        return False
    rows, flatten = softmax.input(0), softmax.input(0).producer
    if flatten is None or kind(flatten) not in ("Flatten", "Reshape"):
        return False
    # In a matrix, every opset's default is the last axis.
    if not rows.shape or rows.rank != 2 or softmax.attrs.get("axis", -1) not in (1, -1):
        return False
    source = flatten.input(0)
    if not source.shape or source.shape != node.output.shape or source.shape[-1] != rows.shape[-1]:
        return False
    if len(softmax.output.uses) > 1 or rewriter.graph.is_output(softmax.output):
        return False
    if rewriter.assigns_to(source):
        return False
    rewriter.replace(node, op_type, [source], axis=-1)
    return True


FLATTENED_SOFTMAX = Pass("flattened_softmax", lambda rewriter: partial(_unflatten, rewriter))
