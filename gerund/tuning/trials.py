"""Runs a model in numpy as if some operators were converted, so that a trial compiles nothing."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from gerund.graph import Array, Graph, Node, Value
from gerund.ops import evaluate
from gerund.tuning.scheme import Candidate, Rounding

Values = Mapping[Value, Array]


class _Part(NamedTuple):
    """A node of the imported graph, of which one ONNX operator may have become several."""

    candidate: Candidate
    operands: Mapping[Value, Rounding]
    results: Mapping[Value, Rounding]


def values_by_name(graph: Graph) -> dict[str, Value]:
    touched = (value for node in graph.nodes() for value in (*node.inputs, *node.outputs))
    values = filter(None, (*graph.inputs, *touched))
    return {name: v for v in values for name in (v.name, *v.aliases)} | dict(graph.outputs)


class Trials:
    def __init__(self, graph: Graph, candidates: Iterable[Candidate] = ()) -> None:
        self._graph, self._nodes = graph, graph.nodes()
        self.values = values_by_name(graph)
        self._last_readers = {v: node for node in self._nodes for v in node.inputs if v}
        self._parts: dict[Node, _Part] = {}
        self._rounded_constants: dict[tuple[Value, Rounding], Array] = {}
        for candidate in candidates:
            self._add(candidate)

    def every_value(self, inputs: Mapping[str, Array]) -> Values:
        """With nothing converted."""
        arrays = self._given(inputs)
        for node in self._nodes:
            self._evaluate(node, None, arrays, {})
        return arrays

    def outputs(
        self, inputs: Mapping[str, Array], converted: Collection[Candidate] = ()
    ) -> dict[str, Array]:
        return self._run(self._given(inputs), converted, None)

    def outputs_from(self, known: Values, converted: Collection[Candidate]) -> dict[str, Array]:
        """`known` is `every_value` of a request. Only what the conversion changes is run again."""
        return self._run({}, converted, known)

    def _run(
        self, arrays: dict[Value, Array], converted: Collection[Candidate], known: Values | None
    ) -> dict[str, Array]:
        for node in self._nodes:
            part = self._parts.get(node)
            part = part if part and part.candidate in converted else None
            if known is None or part or any(value in arrays for value in node.inputs):
                self._evaluate(node, part, arrays, known or {})
            for value in node.inputs:
                if value and self._last_readers[value] is node and not self._graph.is_output(value):
                    arrays.pop(value, None)
        return {name: _read(v, arrays, known or {}) for name, v in self._graph.outputs.items()}

    def _evaluate(
        self, node: Node, part: _Part | None, arrays: dict[Value, Array], known: Values
    ) -> None:
        operands: list[Array | None] = []
        for value in node.inputs:
            if value and part and (rounding := part.operands.get(value)):
                operands.append(self._rounded(value, _read(value, arrays, known), rounding))
            else:
                operands.append(_read(value, arrays, known) if value else None)
        for value, result in zip(node.outputs, evaluate(node, operands), strict=True):
            if value and result is not None:
                rounding = part.results.get(value) if part else None
                arrays[value] = rounding(result) if rounding else result

    def _rounded(self, value: Value, array: Array, rounding: Rounding) -> Array:
        if value.constant is None:
            return rounding(array)
        if (value, rounding) not in self._rounded_constants:
            self._rounded_constants[value, rounding] = rounding(array)
        return self._rounded_constants[value, rounding]

    def _given(self, inputs: Mapping[str, Array]) -> dict[Value, Array]:
        return {value: inputs[value.name] for value in self._graph.inputs}

    def _add(self, candidate: Candidate) -> None:
        def by_value(roundings: Mapping[str, Rounding]) -> dict[Value, Rounding]:
            return {self.values[n]: r for n, r in roundings.items() if n in self.values}

        part = _Part(candidate, by_value(candidate.operands), by_value(candidate.results))
        boundary = {self.values.get(name) for name in candidate.node.input}
        pending = [self.values.get(name) for name in candidate.node.output]
        while pending:
            value = pending.pop()
            if value and value not in boundary and (node := value.producer):
                pending += node.inputs if node not in self._parts else ()
                self._parts[node] = part


def _read(value: Value, arrays: Values, known: Values) -> Array:
    if value.constant is not None:
        return value.constant
    return arrays[value] if value in arrays else known[value]
