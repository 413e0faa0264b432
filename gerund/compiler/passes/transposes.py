"""Removes transposes that move nothing, and joins those that follow one another."""

from functools import partial

from gerund.compiler.passes.matching import forward, kind
from gerund.graph import Node
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter


def _clean(rewriter: Rewriter, node: Node) -> bool:
    order = _permutation(node)
    if order is None:
        return False
    source = node.input(0)
    if source.producer and (first := _permutation(source.producer)) is not None:
        original = source.producer.input(0)
        if not rewriter.assigns_to(original):
            source, order = original, [first[axis] for axis in order]
    if order == sorted(order):
        return forward(rewriter, node, source)
    if source is node.input(0):
        return False
    rewriter.replace(node, "Transpose", [source], perm=order)
    return True


def _permutation(node: Node) -> list[int] | None:
    """None unless this is a Transpose that is known to fit its input."""
    rank = node.input(0).rank if kind(node) == "Transpose" else None
    if rank is None:
        return None
    order = list(node.attrs.get("perm", reversed(range(rank))))
    return order if sorted(order) == list(range(rank)) else None


TRANSPOSES = Pass("transposes", lambda rewriter: partial(_clean, rewriter))
