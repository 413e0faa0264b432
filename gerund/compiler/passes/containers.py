"""Takes tensors out of sequences and optionals whose structure is known, so that they run natively.

A known sequence is first spelled as a SequenceConstruct, through which its readers then look.
"""

from functools import partial

import numpy as np

from gerund.compiler.passes.matching import add_before, forward, kind
from gerund.graph import Array, Node, Symbol, Value
from gerund.graph.containers import is_container, kind_of
from gerund.graph.dtypes import INT64, ONNX_NUMBERS
from gerund.graph.pass_driver import Pass, Rule
from gerund.graph.rewriter import Rewriter
from gerund.ops import infer_node
from gerund.ops.containers import drops_axis, part_sizes, place_of
from gerund.ops.core.evaluation import OPERAND_ERRORS
from gerund.ops.core.rules import axis_of

# A Split gets at most this many outputs.
_MOST_PARTS = 256


def _start(rewriter: Rewriter) -> Rule:
    if not any(map(_concerns_containers, rewriter.nodes)):
        return lambda node: False
    return _Unpacker(rewriter)


def _concerns_containers(node: Node) -> bool:
    return node.op_type.startswith("Optional") or any(map(is_container, node.inputs))


class _Unpacker:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._contents: dict[Value, Array] = {}

    def __call__(self, node: Node) -> bool:
        # Each rewrite tells sizes that the next one may need.
        infer_node(node, self._contents)
        if any(value and self._rewriter.assigns_to(value) for value in node.inputs):
            return False
        try:
            is_rewritten = self._rewrite(node)
        except OPERAND_ERRORS:
            # A run that reaches the node reports what is wrong with it.
            return False
        if is_rewritten and (successor := node.output.producer):
            infer_node(successor, self._contents)
        return is_rewritten

    def _rewrite(self, node: Node) -> bool:
        source = node.optional_input(0)
        match kind(node):
            case "SplitToSequence":
                return self._split(node)
            case "OptionalHasElement" | "OptionalGetElement":
                return self._open_optional(node, source)
            case "SequenceAt" if source and kind(source.producer) == "SplitToSequence":
                return self._read_part(node)
        items = self._items(source, "SequenceConstruct", "SequenceEmpty")
        return items is not None and self._read_items(node, items)

    def _items(self, container: Value | None, *makers: str) -> list[Value] | None:
        maker = container.producer if container else None
        if maker is None or kind(maker) not in makers:
            return None
        items = [value for value in maker.inputs if value]
        return None if any(map(self._rewriter.assigns_to, items)) else items

    def _known(self, value: Value | None) -> Array | None:
        content = self._contents.get(value, value.constant) if value else None
        return None if content is None or content.dtype == object else content

    def _integers(self, node: Node, integers: int | list[int]) -> Value:
        return self._rewriter.graph.new_constant(f"{node.name}/sizes", np.array(integers, INT64))

    def _read_items(self, node: Node, items: list[Value]) -> bool:
        given = node.optional_input(2 if kind(node) == "SequenceInsert" else 1)
        position = self._known(given)
        if given and position is None:
            return False
        match kind(node):
            case "SequenceAt":
                return forward(self._rewriter, node, items[place_of(position, len(items))])
            case "SequenceLength":
                self._rewriter.fold(node, [np.array(len(items), INT64)])
            case "SequenceInsert":
                items.insert(place_of(position, len(items), inserting=True), node.input(1))
                self._rewriter.replace(node, "SequenceConstruct", items)
            case "SequenceErase" if len(items) > 1:
                del items[place_of(position, len(items))]
                self._rewriter.replace(node, "SequenceConstruct", items)
            case "ConcatFromSequence" if items:
                axis = node.attrs["axis"]
                if node.attrs.get("new_axis"):
                    axes = self._integers(node, [axis])
                    items = [add_before(self._rewriter, node, "Unsqueeze", x, axes) for x in items]
                self._rewriter.replace(node, "Concat", items, axis=axis)
            case _:
                return False
        return True

    def _open_optional(self, node: Node, source: Value | None) -> bool:
        items: list[Value] | None = [source] if source else []
        if source and kind_of(source.dtype) == "optional":
            items = self._items(source, "Optional")
        if items is not None and kind(node) == "OptionalHasElement":
            self._rewriter.fold(node, [np.array(bool(items))])
            return True
        return bool(items and forward(self._rewriter, node, items[0]))

    def _split(self, node: Node) -> bool:
        """Where the number of parts is known."""
        x, split = node.input(0), node.optional_input(1)
        if x.shape is None or (split and split.shape is None):
            return False
        squeezes = drops_axis(node, split)
        axis = axis_of(node, len(x.shape))
        size, each = x.shape[axis], self._known(split)
        if split and split.shape and isinstance(split.shape[0], int):
            count = split.shape[0]
        elif isinstance(size, Symbol) or size > _MOST_PARTS**2 or (split and each is None):
            return False
        else:
            sizes = part_sizes(size, each)
            split, count = self._integers(node, sizes), len(sizes)
        if not 0 < count <= _MOST_PARTS:
            return False
        graph = self._rewriter.graph
        parts = [Value(graph.fresh_name(f"{node.output.name}/{i}")) for i in range(count)]
        name = graph.fresh_name(f"{node.name}/Split")
        infer_node(graph.add(Node("Split", name, [x, split], parts, {"axis": axis})))
        if squeezes:
            axes = self._integers(node, [axis])
            parts = [add_before(self._rewriter, node, "Squeeze", part, axes) for part in parts]
        self._rewriter.replace(node, "SequenceConstruct", parts)
        return True

    def _read_part(self, node: Node) -> bool:
        """Where it is not, but the parts are of one size, each is read from the whole."""
        splitter, position = node.input(0).producer, node.input(1)
        assert splitter
        x, each = splitter.input(0), splitter.optional_input(1)
        if x.rank is None or position.rank != 0 or (each and each.rank != 0):
            return False
        if any(value and self._rewriter.assigns_to(value) for value in splitter.inputs):
            return False
        axis, add = axis_of(splitter, x.rank), partial(add_before, self._rewriter, node)
        if drops_axis(splitter, each):
            if each and self._known(each) != 1:
                return False
            self._rewriter.replace(node, "Gather", [x, position], axis=axis)
            return True
        each = add("Cast", each, to=ONNX_NUMBERS[INT64]) if each else self._integers(node, 1)
        size = add("Gather", add("Shape", x), self._integers(node, axis))
        # Picking from all the starts, unlike multiplying, refuses a position past the end.
        starts = add("Range", self._integers(node, 0), size, each)
        start = add("Gather", starts, add("Reshape", position, self._integers(node, [1])))
        bounds = [start, add("Add", start, each), self._integers(node, [axis])]
        self._rewriter.replace(node, "Slice", [x, *bounds])
        return True


CONTAINERS = Pass("containers", _start)
