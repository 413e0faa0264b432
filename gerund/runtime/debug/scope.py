"""Relates an imported graph to the lowered graph that runs in its place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from gerund.drivers.cpu.pages import drop_mapped_pages
from gerund.graph import Graph, Node, Value
from gerund.graph.containers import is_container
from gerund.graph.effects import variable_names
from gerund.graph.provenance import Provenance
from gerund.lower import mark_masks
from gerund.plan.segments import Segment
from gerund.runtime.debug.attention_weights import is_weights_node, weights_nodes
from gerund.runtime.device import computes
from gerund.runtime.runner import GraphRunner
from gerund.wire.records import INPUT, Stats


class Site(NamedTuple):
    """An input or output of an imported operator."""

    node: Node
    io: str
    position: int
    # Whose contents it has: for a variable that was assigned meanwhile, the assignment's output.
    value: Value

    @property
    def name(self) -> str:
        values = self.node.inputs if self.io == "input" else self.node.outputs
        return (values[self.position] or self.value).name


class Scope:
    """The model's graph, or a subgraph of If, Loop or Scan. Its values are the imported ones."""

    def __init__(self, source: Graph, runner: GraphRunner) -> None:
        self.source, self.runner = source, runner
        # In running order, with the branches that passes inlined, after a node for each input.
        self.nodes: list[Node] = []
        # The lowered value that holds each imported one, where there is one.
        self.twins: dict[Value, Value] = {}
        self.children: list[Scope] = []
        # The lowered nodes that cost a task, by their own names and those in their bodies.
        self.tasks = {name: node for node in _working_nodes(runner) for name in names_in(node)}
        # Weights are measured once.
        self.constant_statistics: dict[Value, Stats] = {}
        self._operands: dict[Node, list[Value | None]] = {}
        self._missing: set[Value] = set()
        self._meaning: dict[Value, Value] = {}
        self._add_nodes(source)
        self._find_twins()

    @classmethod
    def of_model(cls, source: Graph, runner: GraphRunner) -> Scope:
        mark_masks(source)
        # That read the start of each weight, which can map in megabytes that packing had dropped.
        for value in (v for node in source.walk() for v in node.inputs):
            if value and value.constant is not None:
                drop_mapped_pages(value.constant)
        scope = cls(source, runner)
        for value in reversed(source.inputs):
            scope.nodes.insert(0, node := Node(INPUT, value.name, [value], []))
            scope._operands[node] = [value]
        return scope

    @cached_property
    def provenances(self) -> Mapping[str, Provenance]:
        return {node.name: node.provenance for node in self.nodes}

    def family(self) -> Iterator[Scope]:
        yield self
        for child in self.children:
            yield from child.family()

    def sites(self, node: Node, io: str) -> list[Site]:
        """The tensors that can be had, and that are not empty in every run."""
        if io == "input" and is_weights_node(node):
            return []
        values = self._operands[node] if io == "input" else node.outputs
        return [
            Site(node, io, position, value)
            for position, value in enumerate(values)
            if value and value not in self._missing and 0 not in (value.shape or ())
            if not is_container(value)
        ]

    def operands(self, node: Node) -> list[Value | None]:
        return self._operands[node]

    def is_hidden(self, value: Value) -> bool:
        return value.constant is None and value not in self.twins

    def can_compute(self, node: Node) -> bool:
        return bool(node.outputs) and self._missing.isdisjoint(self._operands[node])

    def ancestry(self, nodes: Iterable[Node]) -> tuple[set[Node], set[Value]]:
        """The nodes with all that must be recomputed for them, and the stored values they read."""
        found, stored = set(nodes), set()
        pending = list(found)
        while pending:
            for value in filter(None, self._operands[pending.pop()]):
                if value in self.twins:
                    stored.add(value)
                elif value.producer and value.producer not in found:
                    found.add(value.producer)
                    pending.append(value.producer)
        return found, stored

    def _add_nodes(self, graph: Graph) -> None:
        variables = variable_names(graph.nodes())
        latest: dict[str, Value] = {}
        for node in graph.nodes():
            operands = [v and self._meaning.get(v, v) for v in node.inputs]
            operands = [v and latest.get(variables.get(v, ""), v) for v in operands]
            if node.op_type == "Assign":
                latest[variables[node.output]] = node.output
            if node.subgraphs:
                self._add_subgraphs(node, operands)
            for shown in (*weights_nodes(node), node):
                self.nodes.append(shown)
                self._operands[shown] = operands

    def _add_subgraphs(self, node: Node, operands: list[Value | None]) -> None:
        lowered = self.tasks.get(node.name)
        for key, graph in node.attrs.items():
            if not isinstance(graph, Graph):
                continue
            if lowered and (runner := self.runner.subgraphs.get(lowered.attrs.get(key))):  # type: ignore[arg-type]
                self.children.append(Scope(graph, runner))
            elif node.op_type == "If" and any(inner.name in self.tasks for inner in graph.walk()):
                captures = zip(reversed(graph.inputs), reversed(operands), strict=False)
                self._meaning.update((inner, outer) for inner, outer in captures if outer)
                self._add_nodes(graph)

    def _find_twins(self) -> None:
        lowered = self.runner.graph
        variables = variable_names(lowered.nodes())
        by_name = {node.output.name: node.output for node in self.runner.variables}
        for value in lowered.values():
            # A variable's memory changes during a run, so only its first value is read from it.
            # A cache that grows in place is not dense, so it is recomputed from its past.
            if value not in variables and value not in self.runner.pasts:
                by_name.update(dict.fromkeys([value.name, *value.aliases], value))
        values = [*self.source.inputs, *(v for node in self.nodes for v in node.outputs if v)]
        # Two inlined branches may each have a value of the same name.
        bearers = Counter(value.name for value in values)
        for value in values:
            if value.name in by_name and bearers[value.name] == 1:
                self.twins[value] = by_name[value.name]
            elif (
                value.producer is None
                or value.producer.op_type == "Variable"
                or not self.can_compute(value.producer)
            ):
                self._missing.add(value)


def names_in(node: Node) -> Collection[str]:
    """The names of the operators that a lowered node computes."""
    return {node.name, *(inner.name for inner in (node.body.nodes() if node.body else ()))}


def _working_nodes(runner: GraphRunner) -> Iterator[Node]:
    for stage in runner.stages:
        if isinstance(stage, Segment):
            yield from (n for n in stage.nodes if n not in stage.planned and computes(n))
        else:
            yield stage
