"""Recognises scaled dot-product attention around a Softmax."""

from dataclasses import replace
from typing import NamedTuple

from gerund.graph import Node, Value
from gerund.lower.expression import Check, check_for
from gerund.lower.forms import Attention, Heads
from gerund.lower.fuse.elementwise import epilogues
from gerund.lower.fusion import Fuser
from gerund.lower.matching import permutation, scalar_of, scaled, scaling, stand_in
from gerund.lower.terms import build_expression

_MOST_ABSORBED = 8


class _Operand(NamedTuple):
    value: Value
    heads: Heads
    scale: float
    nodes: list[Node]


def fuse_attention(fuser: Fuser) -> None:
    for product in fuser.candidates("MatMul"):
        if fuser.can_merge(product) and product.output.rank in (2, 3, 4):
            chain = next(epilogues(fuser, product.output))
            softmax = fuser.sole_consumer((chain or [product])[-1].output, "Softmax")
            if softmax and _is_over_last_axis(softmax):
                _fuse_around(fuser, product, chain, softmax)


def _fuse_around(fuser: Fuser, product: Node, chain: list[Node], softmax: Node) -> None:
    cleanup = _nan_cleanup(fuser, softmax.output)
    last = (cleanup or [softmax])[-1]
    # Weights that are cast to a half type for the second product are kept wide instead.
    cast = fuser.sole_consumer(last.output, "Cast")
    casts = [cast] if cast and check_for(cast.output) is not Check.NONE else []
    weights = (casts or [last])[-1].output
    mixing = fuser.sole_consumer(weights, "MatMul")
    if mixing is None or mixing.input(0) is not weights or mixing.input(1) is weights:
        return
    rank = product.output.rank
    factors = (product.input(0), product.input(1), mixing.input(1))
    if rank is None or any(value.rank != rank for value in (*factors, weights)):
        return

    plain = tuple(range(rank))
    query = _operand(fuser, factors[0], plain, scalable=True)
    key = _operand(fuser, factors[1], (*plain[:-2], rank - 1, rank - 2), scalable=True, key=True)
    value = _operand(fuser, factors[2], plain)
    if query.heads.group > 1:
        return
    merge, output_axes = _merging_transpose(fuser, mixing.output, plain)

    inputs = [query.value, key.value, value.value]
    scale, rest, result = query.scale * key.scale, chain, product.output
    if chain and (found := scaling(chain[0])) and len(result.uses) == 1:
        scale, rest, result = scale * found[1], chain[1:], chain[0].output
    steps: list[Node] = []
    raw = stand_in(result)
    if scaled(raw, scale, steps) is not raw:
        steps[-1].outputs = [result]
    scores = build_expression([*steps, *rest], inputs, raw if steps else result)
    form = Attention(query.heads, key.heads, value.heads, Heads(output_axes), scores, bool(cleanup))
    nodes = [*query.nodes, *key.nodes, *value.nodes, product, *chain, softmax]
    nodes += [*cleanup, *casts, mixing, *merge]
    fuser.fuse(nodes, softmax, inputs, [nodes[-1].output], form, "Attention")


def _is_over_last_axis(softmax: Node) -> bool:
    rank = softmax.input(0).rank
    axis = softmax.attrs.get("axis", -1 if softmax.opset >= 13 else 1)
    return rank is not None and axis in (-1, rank - 1)


def _nan_cleanup(fuser: Fuser, weights: Value) -> list[Node]:
    """`Where(IsNaN(weights), 0, weights)`."""
    tests = [node for node in weights.consumers if node.op_type == "IsNaN"]
    where = fuser.sole_consumer(tests[0].output, "Where") if tests else None
    if where is None or where.input(2) is not weights or scalar_of(where.input(1)) != 0:
        return []
    return [tests[0], where]


def _operand(
    fuser: Fuser, value: Value, axes: tuple[int, ...], *, scalable: bool = False, key: bool = False
) -> _Operand:
    """Follow an operand back through scaling, transposes and the repetition of heads."""
    current = best = _Operand(value, Heads(axes), 1.0, [])
    while len(current.nodes) < _MOST_ABSORBED and (earlier := _before(fuser, current, scalable)):
        current = earlier
        if len(axes) - 1 in current.heads.axes[-2 if key else -1 :]:
            best = current
    return best


def _before(fuser: Fuser, operand: _Operand, scalable: bool) -> _Operand | None:
    value, heads, scale, nodes = operand
    node = _private_producer(fuser, value, "Mul", "Div", "Transpose", "Reshape")
    if node is None:
        return None
    if scalable and (found := scaling(node)):
        return _Operand(found[0], heads, scale * found[1], [node, *nodes])
    if node.op_type == "Transpose" and (order := permutation(node)):
        moved = replace(heads, axes=tuple(order[axis] for axis in heads.axes))
        return _Operand(node.input(0), moved, scale, [node, *nodes])
    if node.op_type != "Reshape" or value.shape is None or value.rank != 4:
        return None
    middle = _private_producer(fuser, node.input(0), "Expand", "Transpose")
    first = middle and _private_producer(fuser, middle.input(0), "Reshape", "Unsqueeze")
    if not middle or not first or (source := first.input(0)).shape is None or source.rank != 4:
        return None
    batch, count, rows, columns = source.shape
    found_nodes = [first, middle, node, *nodes]
    shapes = (first.output.shape, middle.output.shape, value.shape)
    if middle.op_type == "Transpose":
        # The last two axes swapped while batch and heads are flattened into one.
        flat = batch * count
        swapped = ((flat, rows, columns), (flat, columns, rows), (batch, count, columns, rows))
        if permutation(middle) != (0, 2, 1) or shapes != swapped:
            return None
        moved = replace(heads, axes=tuple((0, 1, 3, 2)[axis] for axis in heads.axes))
        return _Operand(source, moved, scale, found_nodes)
    group = middle.output.shape[2] if middle.output.shape and middle.output.rank == 5 else None
    if not isinstance(group, int) or heads.axes[1] != 1 or group < 1:
        return None
    repeated = (
        (batch, count, 1, rows, columns),
        (batch, count, group, rows, columns),
        (batch, count * group, rows, columns),
    )
    if shapes != repeated:
        return None
    return _Operand(source, replace(heads, group=heads.group * group), scale, found_nodes)


def _private_producer(fuser: Fuser, value: Value, *op_types: str) -> Node | None:
    is_private = len(value.uses) == 1 and not fuser.graph.is_output(value)
    return fuser.producer(value, *op_types) if is_private else None


def _merging_transpose(
    fuser: Fuser, mixed: Value, plain: tuple[int, ...]
) -> tuple[list[Node], tuple[int, ...]]:
    """The Transpose that brings the heads of a position together, and how to undo it."""
    node = fuser.sole_consumer(mixed, "Transpose")
    order = node and permutation(node)
    if not node or not order or order[-1] != plain[-1]:
        return [], plain
    return [node], tuple(order.index(axis) for axis in plain)
