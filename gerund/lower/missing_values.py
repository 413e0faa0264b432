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
    nodes = graph.nodes()
    marked: set[Value] = set()

    def is_filled_in(value: Value, node: Node, index: int) -> bool:
        """`Where(IsNaN(x), other, x)` is an imputer, if x comes from a request's input."""
        test = node.input(0).producer if (node.op_type, index) == ("Where", 2) else node
        return value in given and test is not None and _tests_for_nan(test, value)

    def expects_nan(value: Value, node: Node, index: int) -> bool:
        if node.op_type in _READERS or is_filled_in(value, node, index):
            return True
        return _passes_on(node) and all(output in marked for output in node.outputs if output)

    def visit(value: Value) -> None:
        uses = [use for use in value.uses if use[0].op_type not in READS_ONLY_SHAPE]
        if uses and not graph.is_output(value) and all(expects_nan(value, *use) for use in uses):
            marked.add(value)
            value.cleaned = value.cleaned or value.dtype in FLOAT_TYPES

    if not any(node.op_type in _READERS or node.op_type == "IsNaN" for node in nodes):
        return
    given = set(graph.inputs)
    for node in nodes:
        if _passes_on(node) and not given.isdisjoint(node.inputs):
            given.update(filter(None, node.outputs))
    for node in reversed(nodes):
        for output in filter(None, node.outputs):
            visit(output)
    for value in graph.inputs:
        visit(value)


def _tests_for_nan(node: Node, value: Value) -> bool:
    return node.op_type == "IsNaN" and node.input(0) is value


def _passes_on(node: Node) -> bool:
    if node.op_type in _ARITHMETIC:
        return any(value and value.constant is not None for value in node.inputs)
    return node.op_type in _MOVERS
