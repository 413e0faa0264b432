"""Picks a cut for each node: a strategy starts cuts, and their consumers follow where they can."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gerund.graph import Array, Dim, Graph, Node, Symbol, Value, is_static
from gerund.graph.effects import variable_names
from gerund.lower.cut.halo import halo_rows
from gerund.lower.cut.sizes import is_computable, note_sizes
from gerund.lower.cut.ways import Split, is_multiple, rule_cuts, size_of, stated_cuts
from gerund.lower.planned import shape_only_nodes
from gerund.ops.core.operator import Cut

# Columns are shared out in runs of this many, which keeps the kernels' panels full.
_COLUMN_RUN = 16
_MOST_STEPS_TO_HEADS = 4


class Choice(NamedTuple):
    cut: Cut
    units: Dim


class Chooser:
    def __init__(self, graph: Graph, contents: Mapping[Value, Array], count: int) -> None:
        self._graph, self._contents, self._count = graph, contents, count
        self._planned = shape_only_nodes(graph)
        self._known_sizes: dict[str, tuple[Value, int]] = {}
        variables = variable_names(graph.nodes())
        assigned = {variables[node.output] for node in graph.nodes() if node.op_type == "Assign"}
        self._changing = {value for value, name in variables.items() if name in assigned}
        self._weights = {value for value in graph.values() if value.constant is not None}
        for node in graph.nodes():
            if node.inputs and self._weights.issuperset(filter(None, node.inputs)):
                self._weights.update(filter(None, node.outputs))

    def choose(self, strategy: str) -> dict[Node, Choice]:
        chosen: dict[Node, Choice] = {}
        splits: dict[Value, Split] = {}
        self._known_sizes.clear()
        note_sizes(self._known_sizes, self._graph.inputs)
        for node in self._graph.nodes():
            note_sizes(self._known_sizes, node.inputs)
            if node in self._planned or not self._weights.isdisjoint(node.outputs):
                continue
            cuts = rule_cuts(node, self._contents)
            stated = stated_cuts(node, cuts)
            options = list(_following(node, cuts if stated is None else stated, splits))
            if stated is not None:
                options += (Choice(cut, _leading_size(node, cut)) for cut in stated)
            elif strategy in STRATEGIES:
                options += (Choice(c, u) for c in cuts for u in STRATEGIES[strategy](self, node, c))
            if choice := next((option for option in options if self._works(node, *option)), None):
                chosen[node] = choice
                splits.update((v, Split(a, choice.units)) for v, a in choice.cut.results(node))
        return chosen

    def _works(self, node: Node, cut: Cut, units: Dim) -> bool:
        sliced = [(v, a) for i, v in enumerate(node.inputs) if v and (a := cut.axis(i)) is not None]
        if units == 1 or any(value in self._changing for value, _ in sliced):
            return False
        if cut.halo:
            batch = size_of(node.output, 0)
            return bool(halo_rows(node, self._count)) and is_computable(batch, self._known_sizes)
        made = cut.results(node)
        needed = [units, *(size_of(value, axis) for value, axis in (*sliced, *made))]
        if cut.shape_input is not None:
            needed += node.output.shape or ()
        return all(is_multiple(size_of(*site), units) for site in (*sliced, *made)) and all(
            is_computable(size, self._known_sizes) for size in needed
        )

    def by_batch(self, node: Node, cut: Cut) -> Iterator[Dim]:
        batch = next((value.shape[0] for value in self._graph.inputs if value.shape), 1)
        if cut.output == 0 and size_of(*cut.results(node)[0]) == batch:
            yield batch

    def by_height(self, node: Node, cut: Cut) -> Iterator[Dim]:
        if cut.halo:
            yield size_of(node.output, 2)

    def by_weights(self, node: Node, cut: Cut) -> Iterator[Dim]:
        """How many equal parts the columns of a product's weights could be cut into, best first.

        The product after it is then cut by rows, because its input arrives in those parts.
        """
        is_product = node.op_type in ("MatMul", "MatMulInteger", "Gemm", "Conv")
        if not is_product or node.input(1) not in self._weights or cut.output is None:
            return
        columns = size_of(node.output, cut.output)
        if cut.axis(0) is None and not isinstance(columns, Symbol):
            yield from _head_counts(node.output, columns)
            if columns >= _COLUMN_RUN * self._count:
                yield columns // _COLUMN_RUN
            yield columns


STRATEGIES: Mapping[str, Callable[[Chooser, Node, Cut], Iterator[Dim]]] = MappingProxyType(
    {"batch": Chooser.by_batch, "height": Chooser.by_height, "weights": Chooser.by_weights}
)


def _following(node: Node, cuts: list[Cut], splits: Mapping[Value, Split]) -> Iterator[Choice]:
    """The node's cuts that match how an input is already split, most matching inputs first."""
    held = [
        (index, splits[value])
        for index, value in enumerate(node.inputs)
        if value and value in splits
    ]
    fitting = [(cut, [s for index, s in held if cut.axis(index) == s.axis]) for cut in cuts]
    for cut, matches in sorted(fitting, key=lambda pair: -len(pair[1])):
        for split in matches:
            yield Choice(cut, size_of(node.output, 2) if cut.halo else split.units)


def _leading_size(node: Node, cut: Cut) -> Dim:
    if cut.output is not None:
        return size_of(*cut.results(node)[0])
    return next(size_of(node.inputs[i], a) for i, a in enumerate(cut.inputs) if a is not None)


def _head_counts(value: Value, columns: int) -> Iterator[Dim]:
    """The attention heads that a later Reshape makes of these columns. Ranks get whole heads."""
    values = [value]
    for _ in range(_MOST_STEPS_TO_HEADS):
        followers = [v for old in values for node in old.consumers for v in node.outputs if v]
        for shape in (v.shape for v in followers if v.shape and len(v.shape) > 2):
            if is_static(shape[-2:]) and shape[-2] * shape[-1] == columns and shape[-2] != 1:
                yield shape[-2]
        values = [v for v in followers if v.shape and v.shape[-1] == columns]
