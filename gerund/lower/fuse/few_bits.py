"""Fuses MatMulNBits with what finishes its result, and the two halves of a gated layer."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gerund.graph import DType, Node, Value
from gerund.graph.dtypes import BFLOAT16, FLOAT16
from gerund.lower.expression import Expression
from gerund.lower.forms import FewBitProduct
from gerund.lower.fuse.elementwise import epilogues
from gerund.lower.fusion import Fuser
from gerund.lower.matching import stand_in, step
from gerund.lower.terms import build_expression
from gerund.ops.block_quantization import packed_matrix, rounds_rows
from gerund.ops.core.operator import dtype_of


class _Gated(NamedTuple):
    """`activation` makes one factor of `join` from the gate's result. `other` makes the second."""

    activation: list[Node]
    other: Node
    join: Node


def fuse_few_bit_products(fuser: Fuser) -> None:
    # Gates go first, or the other half would take the join for its own epilogue.
    for node in filter(_has_constant_weights, fuser.candidates("MatMulNBits")):
        for gated in _gated_layers(fuser, node):
            chains = epilogues(fuser, gated.join.output)
            if any(_fuse(fuser, node, chain, gated) for chain in chains):
                break
    for node in filter(_has_constant_weights, fuser.candidates("MatMulNBits")):
        chains = epilogues(fuser, node.output) if fuser.can_merge(node) else iter([[]])
        any(_fuse(fuser, node, chain) for chain in chains)


def plain_form(node: Node) -> FewBitProduct:
    """Of a MatMulNBits with only weights and scales, and nothing fused."""
    epilogue = build_expression([], [], node.output)
    return FewBitProduct(packed_matrix(node), ((1, 2),), dtype_of(node), False, None, epilogue)


def _weights(node: Node) -> list[Value]:
    return [value for value in node.inputs[1:4] if value]


def _has_constant_weights(node: Node) -> bool:
    arrays = [value.constant for value in _weights(node)]
    return not node.optional_input(4) and all(a is not None and a.size for a in arrays)


def _gated_layers(fuser: Fuser, gate: Node) -> Iterator[_Gated]:
    """Each way in which the node is the gate of `activation(x @ gate) * (x @ other)`."""
    if not fuser.can_merge(gate):
        return
    for chain in filter(None, epilogues(fuser, gate.output)):
        *activation, join = chain
        activated = (activation or [gate])[-1].output
        if join.op_type != "Mul" or activated not in join.inputs:
            continue
        other = fuser.producer(join.input(join.input(0) is activated), "MatMulNBits")
        if other and _are_alike(gate, other) and fuser.sole_consumer(other.output, "Mul"):
            yield _Gated(activation, other, join)


def _are_alike(gate: Node, other: Node) -> bool:
    return (
        other is not gate
        and other.input(0) is gate.input(0)
        and _has_constant_weights(other)
        and not other.optional_input(5)
        and (packed_matrix(gate), rounds_rows(gate)) == (packed_matrix(other), rounds_rows(other))
        and [v.dtype for v in _weights(gate)] == [v.dtype for v in _weights(other)]
    )


def _fuse(fuser: Fuser, node: Node, chain: list[Node], gated: _Gated | None = None) -> Node | None:
    products = [node, gated.other] if gated else [node]
    inputs, positions = [node.input(0)], []
    for weights in map(_weights, products):
        positions.append(tuple(range(len(inputs), len(inputs) + len(weights))))
        inputs += weights
    if gated:
        nodes = [*products, *gated.activation, gated.join, *chain]
        gate = _after_bias(node, gated.activation, inputs)
        epilogue = build_expression(chain, inputs, gated.join.output)
    else:
        nodes, gate, epilogue = [node, *chain], None, _after_bias(node, chain, inputs)
    scales = _narrowest_exact([each.input(2) for each in products], dtype_of(node))
    matrix, rounds = packed_matrix(node), rounds_rows(node)
    form = FewBitProduct(matrix, tuple(positions), scales, rounds, gate, epilogue)
    return fuser.fuse(nodes, node, inputs, [nodes[-1].output], form)


def _after_bias(node: Node, chain: list[Node], inputs: list[Value]) -> Expression:
    if not (bias := node.optional_input(5)):
        return build_expression(chain, inputs, node.output)
    raw = stand_in(node.output)
    return build_expression([step("Add", raw, bias, output=node.output), *chain], inputs, raw)


def _narrowest_exact(scales: Sequence[Value], stored: DType) -> DType:
    """A model that was trained in a half type often has scales that fit it."""
    for dtype in (BFLOAT16, FLOAT16) if stored.itemsize > 2 else ():
        arrays = (np.asarray(value.constant) for value in scales)
        with np.errstate(over="ignore"):
            if all(np.array_equal(array.astype(dtype).astype(stored), array) for array in arrays):
                return dtype
    return stored
