"""Nodes that compute sizes and offsets from shapes and the device's index."""

from collections.abc import Container, Iterable
from functools import reduce
from typing import Any

import numpy as np

from gerund.graph import Dim, DType, Graph, Node, Shape, Symbol, Value
from gerund.graph.dtypes import INT64
from gerund.graph.effects import DEVICE_INDEX
from gerund.lower.cut.ways import share


def note_sizes(sources: dict[str, tuple[Value, int]], values: Iterable[Value | None]) -> None:
    """For each unknown size, note in `sources` the first value and axis to read it from."""
    for value in filter(None, values):
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, Symbol) and (factor := dim.factor):
                sources.setdefault(factor, (value, axis))


def is_computable(dim: Dim, factors: Container[str]) -> bool:
    return not isinstance(dim, Symbol) or all(f in factors for term in dim.terms for f in term)


def emit(
    graph: Graph,
    op_type: str,
    hint: str,
    inputs: Iterable[Value],
    dtype: DType | None,
    shape: Shape | None,
    /,
    **attrs: Any,
) -> Value:
    name = graph.fresh_name(f"{hint}/{op_type}")
    return graph.add(Node(op_type, name, inputs, [Value(name, dtype, shape)], attrs)).output


class Sizes:
    """Adds the nodes that compute sizes, each an int64 vector of one element, for the planner."""

    def __init__(self, graph: Graph, rank: int, count: int) -> None:
        self._graph, self._rank, self._count = graph, rank, count
        self._sources: dict[str, tuple[Value, int]] = {}
        self.note(graph.inputs)
        self._made: dict[object, Value] = {}
        # For each symbolic number of units, the symbol for this rank's share of them.
        self.shares: dict[Symbol, Symbol] = {}

    @property
    def index(self) -> Value:
        if DEVICE_INDEX not in self._made:
            initial = np.array([self._rank], INT64)
            self._made[DEVICE_INDEX] = self._emit(
                "Variable", variable=DEVICE_INDEX, initial=initial
            )
        return self._made[DEVICE_INDEX]

    def note(self, values: Iterable[Value | None]) -> None:
        """Let later nodes read sizes from the shapes of these values."""
        note_sizes(self._sources, values)

    def constant(self, *numbers: int) -> Value:
        return self._graph.new_constant("cut/constant", np.array(numbers, INT64))

    def can_compute(self, dim: Dim) -> bool:
        return is_computable(dim, self._sources)

    def of(self, dim: Dim) -> Value:
        if not isinstance(dim, Symbol):
            return self.constant(dim)
        if dim not in self._made:
            products = [
                reduce(self._times, map(self._factor, term), self.constant(coefficient))
                for term, coefficient in dim.terms.items()
            ]
            self._made[dim] = reduce(lambda a, b: self._emit("Add", a, b), products)
        return self._made[dim]

    def local(self, size: Dim, units: Dim) -> Dim:
        """This rank's part of an axis, as a dimension."""
        if isinstance(units, Symbol):
            return self.shares.setdefault(units, Symbol.unknown()) * (size // units)
        return len(share(units, self._rank, self._count)) * (size // units)

    def local_value(self, size: Dim, units: Dim) -> Value:
        start, end = self.bounds(size, units)
        return self._emit("Sub", end, start)

    def bounds(self, size: Dim, units: Dim) -> tuple[Value, Value]:
        """Where this rank's part of an axis starts and ends."""
        keys = ("start", size, units), ("end", size, units)
        if keys[0] not in self._made:
            following = self._emit("Add", self.index, self.constant(1))
            for key, index in zip(keys, (self.index, following), strict=True):
                self._made[key] = self._offsets(index, size, units)
        return self._made[keys[0]], self._made[keys[1]]

    def all_parts(self, size: Dim, units: Dim) -> Value:
        """The size of every rank's part."""
        starts, ends = (
            self._offsets(self.constant(*range(first, first + self._count)), size, units)
            for first in (0, 1)
        )
        return self._emit("Sub", ends, starts)

    def joined(self, sizes: list[Value]) -> Value:
        if not sizes:
            return self.constant()
        return emit(self._graph, "Concat", "cut", sizes, INT64, (len(sizes),), axis=0)

    def _offsets(self, ranks: Value, size: Dim, units: Dim) -> Value:
        first = self._emit("Div", self._times(ranks, self.of(units)), self.constant(self._count))
        return self._times(first, self.of(size // units))

    def _factor(self, name: str) -> Value:
        value, axis = self._sources[name]
        return emit(self._graph, "Shape", "cut", [value], INT64, (1,), start=axis, end=axis + 1)

    def _times(self, a: Value, b: Value) -> Value:
        for one, other in ((a, b), (b, a)):
            if one.constant is not None and one.constant.tolist() == [1]:
                return other
        return self._emit("Mul", a, b)

    def _emit(self, op_type: str, *inputs: Value, **attrs: Any) -> Value:
        shape = inputs[0].shape if inputs else (1,)
        return emit(self._graph, op_type, "cut", inputs, INT64, shape, **attrs)
