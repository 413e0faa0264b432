"""Finds the values in which NaN stands for a missing feature, on its way to what expects one."""

from gerund.graph import Graph, Node, Value
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.lower.planned import READS_ONLY_SHAPE

_READERS = frozenset({
    "Imputer", "LabelEncoder", "OneHotEncoder", "TreeEnsemble", "TreeEnsembleClassifier",
    "TreeEnsembleRegressor",
})  # fmt: skip
_MOVERS = frozenset({
    "ArrayFeatureExtractor", "Cast", "Concat", "FeatureVectorizer", "Flatten", "Gather",
    "Identity", "Reshape", "Scaler", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze",
})  # fmt: skip
# These rescale a feature if their other operand is a constant.
_ARITHMETIC = frozenset({"Add", "Div", "Mul", "Sub"})


def mark_missing_values(graph: Graph) -> None:
    """Set `Value.cleaned` on what is only moved and rescaled until trees or an imputer read it."""
    marked: set[Value] = set()

    def expects_nan(node: Node) -> bool:
        return node.op_type in _READERS or (
            _passes_on(node) and marked.issuperset(filter(None, node.outputs))
        )

    nodes = graph.nodes()
    if not any(node.op_type in _READERS for node in nodes):
        return
    computed = (value for node in reversed(nodes) for value in node.outputs if value)
    for value in (*computed, *graph.inputs):
        readers = [node for node in value.consumers if node.op_type not in READS_ONLY_SHAPE]
        if readers and not graph.is_output(value) and all(map(expects_nan, readers)):
            marked.add(value)
            value.cleaned = value.cleaned or value.dtype in FLOAT_TYPES


def _passes_on(node: Node) -> bool:
    if node.op_type in _ARITHMETIC:
        return any(value and value.constant is not None for value in node.inputs)
    return node.op_type in _MOVERS
