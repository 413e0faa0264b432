"""Edits to a graph that keep its names, and every ordering that matters."""

from collections.abc import Iterable, Sequence
from typing import Any

from gerund.graph.dtypes import Array
from gerund.graph.effects import variable_names
from gerund.graph.ir import Graph, Node, Value, copy_node, copy_value


class Rewriter:
    """Edits a graph for the passes, without changing the order of what it does to variables.

    If the graph has an Assign or a control edge, a node that ran before another still does after
    each edit, through new control edges if need be. In any other graph, order cannot be observed.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes()
        self._variables = variable_names(self.nodes)
        self._assigns: dict[str, list[Node]] = {}
        for node in self.nodes:
            if node.op_type == "Assign":
                self._assigns.setdefault(self._variables[node.output], []).append(node)
        self._ordered = bool(self._assigns) or any(node.control_inputs for node in self.nodes)

    def assigns_to(self, value: Value) -> Sequence[Node]:
        """What overwrites the value, in order. If anything does, its reads must not move."""
        return self._assigns.get(self._variables[value], ()) if value in self._variables else ()

    def remove(self, node: Node) -> None:
        """Remove a node whose outputs are unused, or have become constants."""
        self._unlink(node, node.successors() if self._ordered else [])

    def fold(self, node: Node, arrays: Iterable[Array | None]) -> None:
        """Turn the node's outputs into constants of the same names."""
        self.remove(node)
        for value, array in zip(node.outputs, arrays, strict=True):
            if value and array is not None:
                value.constant, value.dtype, value.shape = array, array.dtype, array.shape

    def bypass(self, node: Node, *equals: Value | None) -> None:
        """Remove a node whose outputs, by position, are the same tensors as `equals`."""
        later = node.successors() if self._ordered else []
        for old, new in zip(node.outputs, equals, strict=False):
            if old and new:
                self.graph.replace_uses(old, new)
        self._unlink(node, later)

    def replace(
        self, node: Node, op_type: str, inputs: Iterable[Value | None], /, **attrs: Any
    ) -> Node:
        """Compute the node's outputs another way, under its name and in the newest opset."""
        successor = Node(op_type, node.name, inputs, node.outputs, attrs)
        self._substitute(node, [successor])
        return successor

    def rewire(self, node: Node, inputs: Iterable[Value | None]) -> None:
        """As `replace`, with only the inputs changed."""
        successor = self.replace(node, node.op_type, inputs, **node.attrs)
        successor.opset, successor.domain = node.opset, node.domain

    def inline(self, node: Node, body: Graph, inputs: Sequence[Value | None]) -> None:
        """Put copies of the body's nodes in the place of a node that computes the same."""
        graph = self.graph
        values = {inner: outer for inner, outer in zip(body.inputs, inputs, strict=True) if outer}
        copies = []
        for outer, inner in zip(node.outputs, body.outputs.values(), strict=False):
            if outer and inner.producer and inner not in values:
                values[inner] = outer
                outer.dtype, outer.shape = inner.dtype, inner.shape
                outer.aliases += self._free_names([inner.name, *inner.aliases])
            elif outer:
                copies.append((inner, outer))
        for inner in body.values():
            if inner not in values:
                values[inner] = copy_value(inner)
                values[inner].name = graph.fresh_name(inner.name)
                values[inner].aliases = self._free_names(inner.aliases)
        twins = {step: copy_node(step, values) for step in body.nodes()}
        for step, twin in twins.items():
            if twin.name != node.name:
                twin.name = graph.fresh_name(twin.name)
            for earlier in step.control_inputs:
                twin.run_after(twins[earlier])
        added = list(twins.values())
        for inner, outer in copies:
            added.append(Node("Identity", graph.fresh_name(node.name), [values[inner]], [outer]))
        self._substitute(node, added)

    def _free_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.graph.fresh_name(name) == name]

    def _substitute(self, node: Node, added: Sequence[Node]) -> None:
        earlier, later = (node.predecessors(), node.successors()) if self._ordered else ([], [])
        self.graph.remove(node)
        for new in added:
            self.graph.add(new)
        _order(earlier, added)
        _order(added, later)

    def _unlink(self, node: Node, later: Sequence[Node]) -> None:
        earlier = node.predecessors() if later else []
        self.graph.remove(node)
        _order(earlier, later)


def _order(earlier: Sequence[Node], later: Sequence[Node]) -> None:
    for second in later:
        implied = set(second.predecessors())
        for first in earlier:
            # A Variable does nothing when it runs, so only what precedes it needs to come first.
            for needed in first.control_inputs if first.op_type == "Variable" else (first,):
                if needed not in implied:
                    second.run_after(needed)
