"""What a loaded graph takes for granted about requests, and the model without that.

Passes, fusion, cuts and batching take sizes of one name to be equal, and weights that the model
also lists as inputs to be constant. ONNX Runtime demands neither, and exporters give one name to
sizes that differ. So each request is checked, and one that departs from this runs on a graph that
is compiled afresh from the imported one.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from gerund.format.model import CompiledModel
from gerund.graph import Array, Graph, NotStatic, Symbol, Value, is_static
from gerund.graph.ir import dependency_order
from gerund.ops import infer_node, infer_types, output_shapes
from gerund.ops.core.inference import operand_of
from gerund.plan.tasks import Sizes


class Departures(NamedTuple):
    # The names that stand for several different sizes.
    sizes: frozenset[str] = frozenset()
    # The weights that are supplied as inputs.
    weights: frozenset[str] = frozenset()

    def joined(self, other: "Departures") -> "Departures":
        return Departures(self.sizes | other.sizes, self.weights | other.weights)


class Assumptions:
    def __init__(self, compiled: CompiledModel) -> None:
        graph = compiled.source
        original = (compiled.original or compiled).source
        self._weights = frozenset(original.defaults.keys() - graph.defaults.keys())
        self._default_shapes = {name: array.shape for name, array in graph.defaults.items()}
        axes: dict[str, list[tuple[str, int]]] = {}
        for value in graph.inputs:
            for axis, dim in enumerate(value.shape or ()):
                if isinstance(dim, Symbol) and dim.name:
                    axes.setdefault(dim.name, []).append((value.name, axis))
        self._namesakes = {name: found for name, found in axes.items() if len(found) > 1}
        self._pairs = [(*found[0], *other) for found in axes.values() for other in found[1:]]

    def __bool__(self) -> bool:
        return bool(self._weights or self._namesakes)

    def departures(self, shapes: Mapping[str, Sizes]) -> Departures | None:
        """None if a request with inputs of these shapes is as assumed. Any may be missing."""
        if self._weights.isdisjoint(shapes) and self._pairs_agree(shapes):
            return None
        known = self._default_shapes | dict(shapes)
        sizes = frozenset(
            name
            for name, axes in self._namesakes.items()
            if len({known[x][axis] for x, axis in axes if axis < len(known.get(x, ()))}) > 1
        )
        weights = self._weights.intersection(shapes)
        return Departures(sizes, weights) if sizes or weights else None

    def _pairs_agree(self, shapes: Mapping[str, Sizes]) -> bool:
        """The quick answer, for a request that has all its inputs."""
        try:
            for one, axis, other, others_axis in self._pairs:
                if shapes[one][axis] != shapes[other][others_axis]:
                    return False
        except LookupError:
            return False
        return True


def with_constant_weights(compiled: CompiledModel) -> CompiledModel:
    """The model as it is loaded first: inputs of fixed shape with a default are constants."""
    if not _weights(compiled.source):
        return compiled
    graph, source = (_specialised(g, Departures()) for g in (compiled.graph, compiled.source))
    kept = {value.name for value in source.inputs}
    shapes = [{name: s[name] for name in s.keys() & kept} for s in compiled.shapes]
    return replace(compiled, graph=graph, source=source, shapes=shapes, original=compiled)


def allowing(original: CompiledModel, departures: Departures) -> CompiledModel:
    """The model for requests that depart in these ways, and in no others."""
    # Imported only now, since it brings `onnx` into the process.
    from gerund.compiler.pipeline import optimised

    source = _specialised(original.source, departures)
    graph = optimised(source) if original.optimisation else source.copy()
    return CompiledModel(graph, source, original.optimisation)


def _weights(graph: Graph) -> set[str]:
    return {v.name for v in graph.inputs if v.name in graph.defaults and is_static(v.shape)}


def _specialised(graph: Graph, departures: Departures) -> Graph:
    graph, constant = graph.copy(), _weights(graph) - departures.weights
    untied = set(map(Symbol.named, departures.sizes))
    for value in graph.inputs:
        if value.name in constant:
            value.constant = graph.defaults.pop(value.name)
        elif value.shape:
            value.shape = tuple(Symbol.unknown() if dim in untied else dim for dim in value.shape)
    graph.inputs = [value for value in graph.inputs if value.constant is None]
    infer_types(graph)
    return graph


def check_operators_accept(source: Graph, shapes: Mapping[str, Sizes]) -> None:
    """Raise the error of the first operator that cannot take such a request, if shapes tell.

    Most requests whose namesakes differ are mistakes, which are not worth a second graph.
    """
    graph = source.copy()
    for value in graph.inputs:
        value.shape = shapes.get(value.name, value.shape)
    contents: dict[Value, Array] = {}
    for node in dependency_order([v.producer for v in graph.outputs.values() if v.producer]):
        infer_node(node, contents)
        if all(value is None or value.shape is not None for value in node.inputs):
            with contextlib.suppress(NotStatic):
                output_shapes(node, [operand_of(v, contents) if v else None for v in node.inputs])
