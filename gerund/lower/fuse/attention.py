"""Recognises scaled dot-product attention around a Softmax."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gerund.graph import Node, Value, is_static
from gerund.lower.caches import joins_a_cache
from gerund.lower.expression import Check, Expression, check_for
from gerund.lower.forms import Attention, CachedAttention, Heads
from gerund.lower.fuse.elementwise import epilogues
from gerund.lower.fusion import Fuser
from gerund.lower.matching import permutation, scalar_of, scaled, scaling, stand_in
from gerund.lower.terms import build_expression
from gerund.ops.core.rules import static

_MOST_ABSORBED = 8
_PLAIN_HEADS = (0, 1, 2, 3)


class _Operand(NamedTuple):
    value: Value
    heads: Heads
    scale: float
    nodes: list[Node]


class _Match(NamedTuple):
    query: _Operand
    key: _Operand
    value: _Operand
    output: Heads
    # Takes the fusion's inputs, and appends to them the masks that the scores read.
    scores: Callable[[list[Value]], Expression]
    zero_nan_rows: bool
    nodes: list[Node]
    softmax: Node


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

    scale, rest, result = query.scale * key.scale, chain, product.output
    if chain and (found := scaling(chain[0])) and len(result.uses) == 1:
        scale, rest, result = scale * found[1], chain[1:], chain[0].output
    steps: list[Node] = []
    raw = stand_in(result)
    if scaled(raw, scale, steps) is not raw:
        steps[-1].outputs = [result]
    scores = partial(build_expression, [*steps, *rest], result=raw if steps else result)
    nodes = [*query.nodes, *key.nodes, *value.nodes, product, *chain, softmax]
    nodes += [*cleanup, *casts, mixing, *merge]
    match = _Match(query, key, value, Heads(output_axes), scores, bool(cleanup), nodes, softmax)
    if not _fuse_with_caches(fuser, match):
        inputs = [query.value, key.value, value.value]
        heads = query.heads, key.heads, value.heads, match.output
        form = Attention(*heads, scores(inputs), match.zero_nan_rows)
        fuser.fuse(nodes, softmax, inputs, [nodes[-1].output], form, "Attention")


def _fuse_with_caches(fuser: Fuser, match: _Match) -> bool:
    """Take in the Concat nodes that append the new keys and values to their pasts."""
    joins = [_appending_concat(fuser, operand, match.nodes) for operand in (match.key, match.value)]
    if not (joins[0] and joins[1]) or joins[0] is joins[1]:
        return False
    concats = [joins[0], joins[1]]
    query_shape, key_shape, value_shape = (x.value.shape or () for x in match[:3])
    sizes = query_shape[match.query.heads.axes[1]], key_shape[1], key_shape[3], value_shape[3]
    if not is_static(sizes) or 0 in sizes or value_shape[1] != key_shape[1]:
        return False
    heads, shared, depth, features = static(sizes)
    if not heads == shared * match.key.heads.group == shared * match.value.heads.group:
        return False
    new = [_new_positions(fuser, concat) for concat in concats]
    inputs = [match.query.value, *(x.value for x in new), *(c.input(0) for c in concats)]
    axes = match.output, match.query.heads, new[0].heads, new[1].heads
    scores = match.scores(inputs)
    form = CachedAttention(heads, shared, depth, features, scores, axes, match.zero_nan_rows)
    nodes = [*new[0].nodes, *new[1].nodes, *concats, *match.nodes]
    outputs = [nodes[-1].output, *(concat.output for concat in concats)]
    return bool(fuser.fuse(nodes, match.softmax, inputs, outputs, form, "Attention"))


def _appending_concat(fuser: Fuser, operand: _Operand, attention: list[Node]) -> Node | None:
    """The Concat that made this operand from a past, if only the attention reads its result."""
    present = operand.value
    concat = fuser.producer(present, "Concat")
    if not (concat and joins_a_cache(fuser.graph, concat)) or operand.heads.axes != _PLAIN_HEADS:
        return None
    return concat if all(node in attention for node in present.consumers) else None


def _new_positions(fuser: Fuser, concat: Node) -> _Operand:
    """What the Concat appends, as it was before the Transpose that put heads first."""
    node = _private_producer(fuser, concat.input(1), "Transpose")
    if node and (order := permutation(node)) and order[-1] == 3:
        return _Operand(node.input(0), Heads(tuple(order)), 1.0, [node])
    return _Operand(concat.input(1), Heads(_PLAIN_HEADS), 1.0, [])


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
