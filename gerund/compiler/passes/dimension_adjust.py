"""Reduces operators that only change a known shape to one Reshape, which is a view, or none."""

from functools import partial

import numpy as np

from gerund.compiler.passes.matching import forward, kind
from gerund.graph import Node, is_static
from gerund.graph.dtypes import INT64
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter

_ADJUSTERS = frozenset({"ExpandDims", "Flatten", "Reshape", "Squeeze", "Unsqueeze"})


def _adjust(rewriter: Rewriter, node: Node) -> bool:
    if not _is_known_adjustment(node):
        return False
    source, shape = node.input(0), node.output.shape or ()
    earlier = source.producer
    if earlier and _is_known_adjustment(earlier) and not rewriter.assigns_to(earlier.input(0)):
        source = earlier.input(0)
    if source.shape == shape:
        return forward(rewriter, node, source)
    if kind(node) == "Reshape" and source is node.input(0):
        return False
    target = rewriter.graph.new_constant(f"{node.name}/shape", np.array(shape, INT64))
    rewriter.replace(node, "Reshape", [source, target], allowzero=1)
    return True


def _is_known_adjustment(node: Node) -> bool:
    return (
        kind(node) in _ADJUSTERS
        and is_static(node.input(0).shape)
        and is_static(node.output.shape)
        and all(value is None or value.constant is not None for value in node.inputs[1:])
    )


DIMENSION_ADJUST = Pass("dimension_adjust", lambda rewriter: partial(_adjust, rewriter))
