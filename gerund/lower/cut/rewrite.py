"""Builds one rank's graph: slices where a cut starts, and collectives where it ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from gerund.graph import DType, Graph, Node, Shape, Symbol, Value
from gerund.graph.dtypes import INT64, ONNX_NUMBERS
from gerund.graph.ir import NEWEST_OPSET, copy_node, copy_value
from gerund.lower.cut.choice import Choice
from gerund.lower.cut.halo import Rows, halo_rows
from gerund.lower.cut.sizes import Sizes, emit
from gerund.lower.cut.ways import Split, share, size_of
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops.core.rules import replaced

# A part of a smaller constant is copied; a larger one stays a view of the mapped file.
_LARGEST_COPIED_BYTES = 64 * 1024


@dataclass(frozen=True, slots=True)
class RankGraph:
    graph: Graph
    # The names of values that hold only this rank's part, and the axis along which parts join.
    axes: Mapping[str, int]
    # For each symbolic number of units, the symbol for this rank's share of them.
    shares: Mapping[Symbol, Symbol]


def rank_graph(whole: Graph, choices: Mapping[Node, Choice], rank: int, count: int) -> RankGraph:
    """Every rank takes the whole inputs and returns the whole outputs."""
    return _Rewriter(whole, rank, count).rewrite(choices)


class _Rewriter:
    def __init__(self, whole: Graph, rank: int, count: int) -> None:
        self._source, self._rank, self._count = whole, rank, count
        self._graph = graph = Graph(whole.name)
        graph.defaults = whole.defaults
        # For each value of the original graph: its copy in this rank's graph, and how that is cut.
        self._twins = {value: copy_value(value) for value in whole.values()}
        self._splits: dict[Value, Split] = {}
        # Other forms of a value that have been made; the key None is the whole of it.
        self._forms: dict[tuple[Value, Split | None], Value] = {}
        names = (name for value in self._twins for name in (value.name, *value.aliases))
        for name in (*names, *(node.name for node in whole.nodes())):
            graph.reserve_name(name)
        for value in whole.inputs:
            graph.add_input(self._twins[value])
        self._sizes = Sizes(graph, rank, count)
        self._part_shapes: dict[tuple[Shape | None, Split], Value] = {}

    def rewrite(self, choices: Mapping[Node, Choice]) -> RankGraph:
        nodes: dict[Node, Node] = {}
        for node in self._source.nodes():
            twin = nodes[node] = copy_node(node, self._twins)
            if node in choices:
                self._cut(node, twin, choices[node])
            elif node.op_type in READS_ONLY_SHAPE and node.input(0) in self._splits:
                self._read_whole_shape(node, twin)
            else:
                twin.inputs = [value and self._form(value, None) for value in node.inputs]
                self._graph.add(twin)
            self._sizes.note(self._twins[value] for value in node.outputs if value)
            for earlier in node.control_inputs:
                twin.run_after(nodes[earlier])
        for name, value in self._source.outputs.items():
            self._graph.set_output(name, self._form(value, None))
        axes = {value.name: split.axis for value, split in self._splits.items()}
        return RankGraph(self._graph, axes, self._sizes.shares)

    def _cut(self, node: Node, twin: Node, choice: Choice) -> None:
        cut, units = choice
        for index, value in enumerate(node.inputs):
            axis = cut.axis(index)
            if value and cut.halo and axis is not None:
                rows = cast(list[Rows], halo_rows(node, self._count))
                twin.inputs[index] = self._with_halo(value, axis, [r.needed for r in rows])
                twin.attrs.pop("auto_pad", None)
                twin.attrs["pads"] = rows[self._rank].pads
            elif value and index != cut.shape_input:
                twin.inputs[index] = self._form(value, None if axis is None else Split(axis, units))
        if cut.output is None:
            self._add_up(node, twin, cut.addend)
            return
        if cut.shape_input is not None:
            twin.inputs[cut.shape_input] = self._part_shape(node.output, Split(cut.output, units))
            if node.op_type == "Reshape":
                twin.attrs["allowzero"], twin.opset = 1, NEWEST_OPSET
        for value, axis in cut.results(node):
            split = self._splits[value] = Split(axis, units)
            self._twins[value].shape = self._local_shape(value, split)
        self._graph.add(twin)

    def _add_up(self, node: Node, twin: Node, addend: int | None) -> None:
        if addend is not None and self._rank:
            twin.inputs = twin.inputs[:addend]
        total = twin.output
        partial = Value(self._graph.fresh_name(f"{total.name}/partial"), total.dtype, total.shape)
        twin.outputs = [partial]
        self._graph.add(twin)
        name = self._graph.fresh_name(f"{node.name}/AllReduce")
        attrs = {"reduction": "sum", "rank_count": self._count}
        self._graph.add(Node("AllReduce", name, [partial], [total], attrs))

    def _read_whole_shape(self, node: Node, twin: Node) -> None:
        value = node.input(0)
        sizes = [
            self._sizes.of(dim)
            if self._sizes.can_compute(dim)
            else self._emit("Shape", value, [twin.input(0)], (1,), INT64, start=axis, end=axis + 1)
            for axis, dim in enumerate(value.shape or ())
        ]
        twin.inputs = [self._sizes.joined(sizes[node.attrs.get("start") : node.attrs.get("end")])]
        is_shape = node.op_type == "Shape"
        twin.op_type, twin.attrs = ("Identity", {}) if is_shape else ("ReduceProd", {"keepdims": 0})
        self._graph.add(twin)

    def _form(self, value: Value, wanted: Split | None) -> Value:
        held = self._splits.get(value)
        if wanted == held:
            return self._twins[value]
        if (value, wanted) not in self._forms:
            made = self._part(value, wanted) if wanted else self._gathered(value, cast(Split, held))
            self._forms[value, wanted] = made
        return self._forms[value, wanted]

    def _part(self, value: Value, split: Split) -> Value:
        axis, units = split
        if value.constant is not None:
            rows = self._rows(value, split, self._rank)
            part = value.constant[(slice(None),) * axis + (slice(rows.start, rows.stop),)]
            part = part if part.nbytes > _LARGEST_COPIED_BYTES else part.copy()
            return self._graph.new_constant(f"{value.name}/part", part)
        bounds = self._sizes.bounds(size_of(value, axis), units)
        inputs = [self._form(value, None), *bounds, self._sizes.constant(axis)]
        return self._emit("Slice", value, inputs, self._local_shape(value, split))

    def _gathered(self, value: Value, split: Split) -> Value:
        parts = self._sizes.all_parts(size_of(value, split.axis), split.units)
        inputs = [self._twins[value], parts]
        attrs = {"axis": split.axis, "rank_count": self._count}
        return self._emit("AllGather", value, inputs, value.shape, None, **attrs)

    def _with_halo(self, value: Value, axis: int, needed: list[range]) -> Value:
        """This rank's needed rows, after swapping those at the edges with its neighbours."""
        split, mine = self._splits.get(value), needed[self._rank]
        if split is None or split.axis != axis:
            everything = range(int(size_of(value, axis)))
            return self._some_rows(self._form(value, None), axis, everything, mine)
        twin = self._twins[value]
        held = [self._rows(value, split, rank) for rank in range(self._count)]
        for peer, theirs in enumerate(needed):
            if peer != self._rank and (rows := _overlap(held[self._rank], theirs)):
                edge = self._some_rows(twin, axis, held[self._rank], rows)
                self._emit("Send", value, [edge], (0,), None, source=self._rank, destination=peer)
        pieces = []
        for peer, theirs in enumerate(held):
            if (rows := _overlap(theirs, mine)) and peer == self._rank:
                pieces.append(self._some_rows(twin, axis, theirs, rows))
            elif rows:
                # The rows arrive shaped like this rank's own, whose batch size may be symbolic.
                shape = replaced(twin.shape or (), axis, len(rows))
                attrs = {"source": peer, "destination": self._rank}
                attrs["element_type"] = ONNX_NUMBERS[cast(DType, value.dtype)]
                sizes = self._sizes.joined([self._sizes.of(dim) for dim in shape])
                pieces.append(self._emit("Receive", value, [sizes], shape, None, **attrs))
        if len(pieces) == 1:
            return pieces[0]
        shape = replaced(twin.shape or (), axis, len(mine))
        return self._emit("Concat", value, pieces, shape, None, axis=axis)

    def _some_rows(self, value: Value, axis: int, held: range, wanted: range) -> Value:
        if wanted == held:
            return value
        numbers = wanted.start - held.start, wanted.stop - held.start, axis
        shape = replaced(value.shape or (), axis, len(wanted))
        return self._emit("Slice", value, [value, *map(self._sizes.constant, numbers)], shape)

    def _rows(self, value: Value, split: Split, rank: int) -> range:
        units = int(split.units)
        run, mine = int(size_of(value, split.axis)) // units, share(units, rank, self._count)
        return range(mine.start * run, mine.stop * run)

    def _local_shape(self, value: Value, split: Split) -> Shape:
        size = self._sizes.local(size_of(value, split.axis), split.units)
        return replaced(value.shape or (), split.axis, size)

    def _part_shape(self, value: Value, split: Split) -> Value:
        key = (value.shape, split)
        if key not in self._part_shapes:
            sizes = [self._sizes.of(dim) for dim in value.shape or ()]
            sizes[split.axis] = self._sizes.local_value(size_of(value, split.axis), split.units)
            self._part_shapes[key] = self._sizes.joined(sizes)
        return self._part_shapes[key]

    def _emit(
        self,
        op_type: str,
        about: Value,
        inputs: list[Value],
        shape: Shape | None,
        dtype: DType | None = None,
        /,
        **attrs: Any,
    ) -> Value:
        dtype = about.dtype if dtype is None else dtype
        return emit(self._graph, op_type, about.name, inputs, dtype, shape, **attrs)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
