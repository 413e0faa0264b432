"""Removes nodes that only pass their input on."""

from functools import partial

from gerund.compiler.passes.matching import is_used, kind
from gerund.graph import Node
from gerund.graph.ir import dependency_order
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter

_FORWARDERS = frozenset({"Identity", "PreventGradient", "Snapshot", "StopGradient"})


def _remove(rewriter: Rewriter, node: Node) -> bool:
    if not (kind(node) in _FORWARDERS or _is_idle_dropout(rewriter, node)):
        return False
    if _is_overwritten_while_needed(rewriter, node):
        return False
    rewriter.bypass(node, node.input(0))
    return True


def _is_idle_dropout(rewriter: Rewriter, node: Node) -> bool:
    if kind(node) != "Dropout" or any(is_used(rewriter, mask) for mask in node.outputs[1:]):
        return False
    training = node.optional_input(2)
    return training is None or (training.constant is not None and not training.constant.any())


def _is_overwritten_while_needed(rewriter: Rewriter, node: Node) -> bool:
    assigns = rewriter.assigns_to(node.input(0))
    if not assigns:
        return False
    before = set(dependency_order([node]))
    later = [assign for assign in assigns if assign not in before]
    if later and rewriter.graph.is_output(node.output):
        return True
    readers = node.output.consumers
    return any(not set(dependency_order([assign])).issuperset(readers) for assign in later)


SNAPSHOT = Pass("snapshot", lambda rewriter: partial(_remove, rewriter))
