"""Removes nodes that neither an output nor an Assign needs."""

from functools import partial

from gerund.compiler.passes.matching import is_used, kind
from gerund.graph import Node
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops import find_operator
from gerund.ops.collectives import is_collective


def _remove(rewriter: Rewriter, node: Node) -> bool:
    if any(is_used(rewriter, value) for value in node.outputs) or _may_have_effects(node):
        return False
    rewriter.remove(node)
    return True


def _may_have_effects(node: Node) -> bool:
    if kind(node) == "Assign" or is_collective(node):
        return True
    return node.op_type == "FrameworkOp" and not find_operator(node)


DEAD_CODE = Pass("dead_code", lambda rewriter: partial(_remove, rewriter))
