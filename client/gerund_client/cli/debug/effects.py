"""What one operator's error does to the outputs of a model that is otherwise exact."""

from collections.abc import Mapping

from gerund.errors import GerundError
from gerund.graph import Array, Graph, Value
from gerund.ops import evaluate
from gerund_client.cli.debug.attribution import operand


class Effects:
    """`arrays` has the inputs and tensors of one run of the graph, by name."""

    def __init__(self, graph: Graph, arrays: Mapping[str, Array], seed: int) -> None:
        self._graph, self._nodes, self._seed = graph, graph.nodes(), seed
        self._values = {value.name: value for value in graph.values()}
        self.exact = {value: arrays[name] for name, value in self._values.items() if name in arrays}
        self._last_reader = {value: node for node in self._nodes for value in node.inputs}

    def outputs_with(self, name: str, array: Array) -> dict[Value, Array] | None:
        """The outputs that follow from the tensor, with this array as it. None if that fails."""
        if name not in self._values:
            return None
        changed = {self._values[name]: array}
        for node in self._nodes:
            if changed.keys().isdisjoint(node.inputs):
                continue
            try:
                operands = [
                    operand(value, changed if value in changed else self.exact) if value else None
                    for value in node.inputs
                ]
                results = zip(node.outputs, evaluate(node, operands, self._seed), strict=True)
            except (GerundError, KeyError):
                return None
            changed.update((v, result) for v, result in results if v and result is not None)
            for value in filter(None, node.inputs):
                if self._last_reader[value] is node and not self._graph.is_output(value):
                    changed.pop(value, None)
        return {v: a for v, a in changed.items() if self._graph.is_output(v) and v in self.exact}
