"""GlobalAveragePool and GlobalMaxPool, which are reductions over the spatial axes."""

from types import MappingProxyType

from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.kernels.reduction import Reduction
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.ops.core.operator import dtype_of

_REDUCTIONS = MappingProxyType({"GlobalAveragePool": "ReduceMean", "GlobalMaxPool": "ReduceMax"})
OP_TYPES = frozenset(_REDUCTIONS)

# The last opset in which a reduction's axes are an attribute.
_AXES_AS_ATTRIBUTE = 17


def supports(node: Node) -> bool:
    return (
        node.op_type in OP_TYPES
        and not node.domain
        and dtype_of(node) in FLOAT_TYPES
        and (node.input(0).rank or 0) > 2
    )


def prepare(node: Node, context: Context) -> Reduction:
    attrs = {"axes": list(range(2, node.input(0).rank or 0))}
    op_type = _REDUCTIONS[node.op_type]
    reduction = Node(op_type, node.name, node.inputs, node.outputs, attrs, opset=_AXES_AS_ATTRIBUTE)
    return Reduction(reduction, context)
