"""Fuses matrix products with what prepares their operands and what finishes their results."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.lower.forms import IntegerProduct, Product
from gerund.lower.fuse.elementwise import epilogues
from gerund.lower.fusion import Fuser
from gerund.lower.matching import permutation, scaled, scaling, stand_in, step
from gerund.lower.terms import build_expression

_OP_TYPES = ("MatMul", "Gemm", "MatMulInteger")
_MOST_MERGED = 4


class _Match(NamedTuple):
    nodes: list[Node]
    inputs: list[Value]
    output: Value
    form: Product | IntegerProduct


class _Factor(NamedTuple):
    value: Value
    transposed: bool
    scale: float
    nodes: list[Node]


def fuse_products(fuser: Fuser) -> None:
    """Give each product its form, merged with those like it that share its left operand."""
    for node in fuser.candidates(*_OP_TYPES):
        for match in _matches(fuser, node):
            if _merge_with_siblings(fuser, node, match) or fuser.fuse(
                match.nodes, node, match.inputs, [match.output], match.form
            ):
                break


def _matches(fuser: Fuser, node: Node) -> Iterator[_Match]:
    """The ways to fuse the product, from the largest to the node alone."""
    if fuser.can_merge(node):
        regrouping = _regrouping(fuser, node.output)
        if regrouping:
            for chain in epilogues(fuser, regrouping.output):
                yield _match(fuser, node, [regrouping], chain, absorb=True)
        for chain in epilogues(fuser, node.output):
            yield _match(fuser, node, [], chain, absorb=True)
    yield _match(fuser, node, [], [], absorb=False)


def _match(
    fuser: Fuser, node: Node, views: list[Node], chain: list[Node], *, absorb: bool
) -> _Match:
    result = (views or [node])[-1].output
    output = chain[-1].output if chain else result
    chain = [*_scale_products(fuser, chain), *chain]
    nodes = [node, *views, *chain]
    if node.op_type == "MatMulInteger":
        inputs = [value for value in node.inputs if value]
        a_zero = 2 if node.optional_input(2) else None
        b_zero = len(inputs) - 1 if node.optional_input(3) else None
        epilogue = build_expression(chain, inputs, result)
        return _Match(nodes, inputs, output, IntegerProduct(epilogue, a_zero, b_zero))

    a, b = (_factor(fuser, node, index, absorb) for index in (0, 1))
    steps: list[Node] = []
    raw = stand_in(result)
    total = scaled(raw, a.scale * b.scale * node.attrs.get("alpha", 1.0), steps)
    if (bias := node.optional_input(2)) and (beta := node.attrs.get("beta", 1.0)):
        steps.append(step("Add", total, scaled(bias, beta, steps), output=result))
    if steps:
        steps[-1].outputs = [result]
    inputs = [a.value, b.value]
    epilogue = build_expression([*steps, *chain], inputs, raw if steps else result)
    form = Product(epilogue, a.transposed, b.transposed)
    return _Match([*a.nodes, *b.nodes, *nodes], inputs, output, form)


def _factor(fuser: Fuser, product: Node, index: int, absorb: bool) -> _Factor:
    """An operand as it is before transposes of its last two axes and multiples by a constant."""
    value, scale = product.input(index), 1.0
    transposed = bool(product.attrs.get(("transA", "transB")[index], 0))
    nodes: list[Node] = []
    while absorb and len(nodes) < 3 and (node := fuser.producer(value, "Transpose", "Mul", "Div")):
        if len(value.uses) > 1 or fuser.graph.is_output(value) or value.dtype not in FLOAT_TYPES:
            break
        if found := scaling(node):
            value, scale = found[0], scale * found[1]
        elif node.op_type == "Transpose" and _swaps_last_axes(node):
            value, transposed = node.input(0), not transposed
        else:
            break
        nodes.insert(0, node)
    return _Factor(value, transposed, scale, nodes)


def _swaps_last_axes(transpose: Node) -> bool:
    axes = permutation(transpose) or ()
    return len(axes) > 1 and axes == (*range(len(axes) - 2), len(axes) - 1, len(axes) - 2)


def _regrouping(fuser: Fuser, value: Value) -> Node | None:
    """A Reshape that keeps the rows, as follows the Gemm of a layer that flattened its batch."""
    node = fuser.sole_consumer(value, "Reshape")
    if node is None or not value.shape or not node.output.shape or value.producer is None:
        return None
    bias = value.producer.optional_input(2) if value.producer.op_type == "Gemm" else None
    has_row_bias = bias is None or (bias.rank is not None and bias.rank < 2)
    return node if has_row_bias and value.shape[-1] == node.output.shape[-1] else None


def _scale_products(fuser: Fuser, chain: list[Node]) -> list[Node]:
    """Products of a scalar and a constant that only the chain reads: a quantised layer's scales."""
    operands = dict.fromkeys(value for node in chain for value in node.inputs if value)
    return [
        node
        for value in operands
        if (node := fuser.producer(value, "Mul"))
        and node not in chain
        and fuser.sole_consumer(value, "Mul", "Div") in chain
        and all(v and (v.constant is not None or v.shape == ()) for v in node.inputs)
    ]


def _merge_with_siblings(fuser: Fuser, node: Node, match: _Match) -> Node | None:
    if match.inputs[1].constant is None or not fuser.can_merge(node):
        return None
    group = [match]
    for sibling, index in list(islice(match.inputs[0].uses, 2 * _MOST_MERGED)):
        is_product = sibling.op_type == node.op_type and index == 0 and sibling is not node
        if is_product and len(group) < _MOST_MERGED and fuser.can_merge(sibling):
            other = next(_matches(fuser, sibling))
            if _are_alike(match, other):
                group.append(other)
    nodes = [member for each in group for member in each.nodes]
    if len(group) == 1 or len(set(nodes)) < len(nodes):
        return None
    inputs = [value for each in group for value in each.inputs]
    return fuser.fuse(nodes, node, inputs, [each.output for each in group], match.form)


def _are_alike(first: _Match, second: _Match) -> bool:
    """Whether they differ only in the contents of constants."""
    return (
        first.form == second.form
        and first.output.shape == second.output.shape
        and len(first.inputs) == len(second.inputs)
        and all(
            a is b
            or (
                a.constant is not None
                and b.constant is not None
                and (a.dtype, a.shape) == (b.dtype, b.shape)
            )
            for a, b in zip(first.inputs, second.inputs, strict=True)
        )
    )
