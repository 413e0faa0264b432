"""Recognises LayerNorm and RMSNorm, as operators and as exporters spell them out."""

from typing import NamedTuple

from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.lower.forms import Normalization
from gerund.lower.fuse.elementwise import epilogues, prologue
from gerund.lower.fusion import Fuser
from gerund.lower.matching import scalar_of, stand_in, step, with_scalar
from gerund.lower.terms import build_expression
from gerund.ops.normalization import epsilon

_OPERATORS = ("LayerNormalization", "RMSNormalization")


class _Match(NamedTuple):
    nodes: list[Node]
    source: Value
    axes: int
    epsilon: float
    centred: bool
    # The normalised value, and the steps from it to the last node's output.
    result: Value
    steps: list[Node]


def fuse_normalizations(fuser: Fuser) -> None:
    for node in fuser.candidates("ReduceMean", *_OPERATORS):
        match = _operator(node) if node.op_type in _OPERATORS else _spelled_out(fuser, node)
        if match is None or match.source.dtype not in FLOAT_TYPES:
            continue
        if fuser.can_merge(node):
            before = prologue(fuser, match.source, match.nodes)
            if any(
                _fuse(fuser, match, before, after)
                for after in epilogues(fuser, match.nodes[-1].output)
            ):
                continue
        _fuse(fuser, match, [], [])


def _fuse(fuser: Fuser, match: _Match, before: list[Node], after: list[Node]) -> Node | None:
    inputs: list[Value] = []
    first = build_expression(before, inputs, output=match.source)
    last = build_expression([*match.steps, *after], inputs, match.result)
    form = Normalization(first, last, match.axes, match.epsilon, match.centred)
    nodes = [*before, *match.nodes, *after]
    op_type = _OPERATORS[not match.centred]
    return fuser.fuse(nodes, match.nodes[-1], inputs, [nodes[-1].output], form, op_type)


def _operator(node: Node) -> _Match | None:
    source = node.input(0)
    axis = node.attrs.get("axis", -1)
    if source.rank is None or not -source.rank <= axis < source.rank:
        return None
    result = stand_in(node.output)
    steps = [step("Mul", result, node.input(1), output=stand_in(result))]
    if bias := node.optional_input(2):
        steps.append(step("Add", steps[0].output, bias, output=node.output))
    steps[-1].outputs = [node.output]
    axes = source.rank - axis % source.rank
    centred = node.op_type == "LayerNormalization"
    return _Match([node], source, axes, epsilon(node), centred, result, steps)


def _spelled_out(fuser: Fuser, variance: Node) -> _Match | None:
    axes = _trailing_axes(variance)
    square = fuser.producer(variance.input(0), "Pow", "Mul")
    padding = fuser.sole_consumer(variance.output, "Add")
    padded = padding and with_scalar(padding)
    if not (axes and square and padding and padded and _squares(square)):
        return None
    source = square.input(0)
    division = _division_by_root(fuser, source, padding.output)
    if not division:
        return None
    nodes = [square, variance, padding, *division]
    centring = fuser.producer(source, "Sub")
    mean = centring and fuser.producer(centring.input(1), "ReduceMean")
    if (
        centring
        and mean
        and mean.input(0) is centring.input(0)
        and _trailing_axes(mean) == axes
        and fuser.sole_consumer(mean.output, "Sub")
        and set(source.consumers) == {square, division[-1]}
        and not fuser.graph.is_output(source)
    ):
        nodes = [mean, centring, *nodes]
        return _Match(nodes, mean.input(0), axes, padded[1], True, nodes[-1].output, [])
    return _Match(nodes, source, axes, padded[1], False, nodes[-1].output, [])


def _trailing_axes(mean: Node) -> int:
    """How many axes a ReduceMean covers, if they are the last ones and it keeps them; else 0."""
    rank, given = mean.input(0).rank, mean.optional_input(1)
    if not rank or not mean.attrs.get("keepdims", 1) or (given and given.constant is None):
        return 0
    listed = given.constant if given else None
    axes = mean.attrs.get("axes", []) if listed is None else listed.ravel().tolist()
    from_end = sorted(axis - rank if axis >= 0 else axis for axis in axes)
    return len(axes) if len(axes) <= rank and from_end == list(range(-len(axes), 0)) else 0


def _squares(node: Node) -> bool:
    if node.op_type == "Mul":
        return node.input(0) is node.input(1)
    exponent = node.input(1).constant
    is_two = exponent is not None and exponent.size == 1 and exponent.item() == 2
    return is_two and node.output.rank == node.input(0).rank


def _division_by_root(fuser: Fuser, dividend: Value, radicand: Value) -> list[Node]:
    """The nodes of `x / sqrt(v)`, `x * (1 / sqrt(v))` or `x * v ** -0.5`."""
    root = fuser.sole_consumer(radicand, "Sqrt", "Pow")
    if root is None or (root.op_type == "Pow" and with_scalar(root) != (radicand, -0.5)):
        return []
    nodes = [root]
    if root.op_type == "Sqrt":
        inverse = fuser.sole_consumer(root.output, "Div", "Reciprocal")
        if inverse is None:
            return []
        nodes.append(inverse)
        if inverse.inputs == [dividend, root.output]:
            return nodes
        is_one_over = scalar_of(inverse.input(0)) == 1 and inverse.output.rank == dividend.rank
        if inverse.op_type == "Div" and not is_one_over:
            return []
    product = fuser.sole_consumer(nodes[-1].output, "Mul")
    return [*nodes, product] if product and dividend in product.inputs else []
