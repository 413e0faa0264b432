"""What names mean at one place in an ONNX model: in a graph, a subgraph or a function call."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph, Value
from gerund.graph.provenance import Provenance


@dataclass(slots=True)
class Scope:
    graph: Graph
    opsets: Mapping[str, int]
    # The scope around a subgraph. A function sees only its arguments, so it has none.
    outer: Scope | None = None
    values: dict[str, Value | None] = field(default_factory=dict)
    # Each outer value that the subgraph reads, and the input that stands for it.
    captures: dict[Value, Value] = field(default_factory=dict)
    # What shape arithmetic in this graph is known to compute.
    contents: dict[Value, Array] = field(default_factory=dict)
    # Inside a function: the caller's name and a slash, its attributes and its output names.
    prefix: str = ""
    arguments: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    results: Mapping[str, str] = field(default_factory=dict)
    # That of the call, for the nodes that have none of their own.
    provenance: Provenance | None = None
    depth: int = 0

    def find(self, name: str, reader: str) -> Value | None:
        """None for an optional input that is left out."""
        if not name or name in self.values:
            return self.values.get(name)
        if self.outer is None:
            raise GerundError(Code.INVALID_MODEL, f"{reader} reads {name!r}, which nothing defines")
        outer = self.outer.find(name, reader)
        inner = outer and Value(outer.name, outer.dtype, outer.shape, outer.constant)
        if outer and inner and outer.constant is None:
            inner = self.captures.setdefault(outer, inner)
        self.values[name] = inner
        return inner

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values:
            raise GerundError(Code.INVALID_MODEL, f"the value {name!r} is defined twice")
        self.values[name] = value
        if value:
            self.graph.reserve_name(value.name)

    def nested(self, name: str) -> Scope:
        return Scope(
            Graph(name),
            self.opsets,
            self,
            prefix=self.prefix,
            arguments=self.arguments,
            provenance=self.provenance,
            depth=self.depth + 1,
        )

    def with_arguments(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """The node with the caller's attributes in place of references to them."""
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        bound = onnx.NodeProto()
        bound.CopyFrom(node)
        del bound.attribute[:]
        for attribute in node.attribute:
            reference = attribute.ref_attr_name
            if given := self.arguments.get(reference) if reference else attribute:
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound
