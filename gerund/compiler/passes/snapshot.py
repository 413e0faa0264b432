"""Removes nodes that only pass their input on."""

from bisect import bisect
from functools import cache
from itertools import pairwise

from gerund.compiler.passes.matching import is_used, kind
from gerund.graph import Node
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter

_FORWARDERS = frozenset({"Identity", "PreventGradient", "Snapshot", "StopGradient"})


class _Remover:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._positions = {node: position for position, node in enumerate(rewriter.nodes)}
        self._are_assigned_in_turn = cache(self._check_turns)

    def __call__(self, node: Node) -> bool:
        if not (kind(node) in _FORWARDERS or self._is_idle_dropout(node)):
            return False
        if self._may_be_overwritten_while_needed(node):
            return False
        self._rewriter.bypass(node, node.input(0))
        return True

    def _is_idle_dropout(self, node: Node) -> bool:
        if kind(node) != "Dropout" or any(is_used(self._rewriter, v) for v in node.outputs[1:]):
            return False
        training = node.optional_input(2)
        return training is None or (training.constant is not None and not training.constant.any())

    def _may_be_overwritten_while_needed(self, node: Node) -> bool:
        assigns = self._rewriter.assigns_to(node.input(0))
        if not assigns:
            return False
        # Where assignments have an order, only the two around the node matter.
        split = bisect(assigns, self._positions[node], key=self._positions.__getitem__)
        if not self._are_assigned_in_turn(assigns[0]):
            return True
        if split and not self._precedes(assigns[split - 1], node):
            return True
        return split < len(assigns) and (
            self._rewriter.graph.is_output(node.output)
            or not all(self._precedes(reader, assigns[split]) for reader in node.output.consumers)
        )

    def _check_turns(self, first: Node) -> bool:
        assigns = self._rewriter.assigns_to(first.output)
        return all(self._precedes(earlier, later) for earlier, later in pairwise(assigns))

    def _precedes(self, earlier: Node, later: Node) -> bool:
        """Whether `later` is `earlier` or waits for it. Only what lies between is searched."""
        seen, pending = {later}, [later]
        while pending and earlier not in seen:
            for node in pending.pop().predecessors():
                if node not in seen and self._positions[node] >= self._positions[earlier]:
                    seen.add(node)
                    pending.append(node)
        return earlier in seen


SNAPSHOT = Pass("snapshot", _Remover)
