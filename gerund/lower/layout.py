"""Keeps channels innermost in memory through convolutions and what lies between them."""

from collections.abc import Sequence

from gerund.graph import Graph, Layout, Node, Value
from gerund.graph.effects import variable_names
from gerund.graph.ir import copy_value
from gerund.lower.expression import Elementwise
from gerund.lower.fuse.channel_shuffle import ChannelShuffle
from gerund.lower.integer_forms import IntegerLayer, IntegerPool
from gerund.lower.planned import READS_ONLY_SHAPE, planned_nodes
from gerund.lower.target import Target

_CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
_SHUFFLE = "ChannelShuffle"
# Operators that gain enough from channels-last memory to pay for converting their input.
_WINDOWED = _CONVOLUTIONS | {"MaxPool", "AveragePool", "LRN", "Resize", "Upsample", _SHUFFLE}
# Operators that work in whichever layout their input has, as elementwise ones do.
_INDIFFERENT = frozenset({
    "BatchNormalization", "InstanceNormalization", "GroupNormalization", "GlobalAveragePool",
    "GlobalMaxPool", "Concat", "Split", "Slice", "Pad", "Transpose", "ReduceMean", "ReduceSum",
    "ReduceMax", "ReduceMin",
})  # fmt: skip
# A convolution reads an image with so few channels straight from row-major memory.
_FEW_CHANNELS = 4


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def lies_as(value: Value, layout: Layout) -> bool:
    """Whether the value's bytes are in that order, which axes of size 1 do not affect."""
    if value.shape is None:
        return value.layout == layout
    shape = value.shape
    ours, theirs = (
        [axis for axis in order or range(len(shape)) if shape[axis] != 1]
        for order in (value.layout, layout)
    )
    return ours == theirs


def lies_channels_last(value: Value) -> bool:
    return value.rank is not None and value.rank > 2 and lies_as(value, channels_last(value.rank))


def lay_out(graph: Graph, target: Target) -> None:
    """Set `Value.layout`, and add a Relayout wherever a consumer needs another one."""
    if target.channels_last:
        _Layouts(graph, target).assign()


class _Layouts:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph = graph
        self._target = target
        self._planned = planned_nodes(graph)
        # A copy of a variable would not be ordered against the assignments to it.
        self._variables = variable_names(graph.nodes())
        # The same tensor in the other layout.
        self._twins: dict[Value, Value] = {}

    def assign(self) -> None:
        nodes = [node for node in self._graph.nodes() if node not in self._planned]
        wanted = _wanted_channels_last(nodes)
        for node in nodes:
            if node.op_type in READS_ONLY_SHAPE:
                continue
            if not any(self._try(node, *option) for option in self._options(node, wanted)):
                self._apply(node, [None] * len(node.inputs), [None] * len(node.outputs))
        for name, value in list(self._graph.outputs.items()):
            if value.layout:
                self._graph.set_output(name, self._relaid(value, None))

    def _options(self, node: Node, wanted: set[Value]) -> list[tuple[list[Layout], list[Layout]]]:
        """Layouts for the node's inputs and outputs, best first."""
        if node.touches_objects:
            return []
        kind = _kind(node)
        rank = max((value.rank or 0 for value in node.inputs if value), default=0)
        inputs = [self._preferred(value, rank) for value in node.inputs]
        outputs = [self._preferred(value, rank) for value in node.outputs]
        if kind == "Transpose":
            outputs = outputs if node.output in wanted else [None]
            return [([node.input(0).layout], outputs)]
        if kind in _WINDOWED:
            if isinstance(node.form, IntegerLayer):
                return [(inputs, outputs)]
            if kind in _CONVOLUTIONS and _has_few_channels(node.input(0)):
                return [([node.input(0).layout, *inputs[1:]], outputs), (inputs, outputs)]
            return [(inputs, outputs)]
        arrives = any(value and value.layout and value.rank == rank for value in node.inputs)
        if arrives and _is_indifferent(node):
            return [(inputs, outputs)]
        return []

    def _preferred(self, value: Value | None, rank: int) -> Layout:
        if not value or value.constant is not None or value.producer in self._planned:
            return None
        if value in self._variables:
            return None
        if rank < 3 or value.rank != rank or (not value.layout and lies_channels_last(value)):
            return None
        return channels_last(rank)

    def _try(self, node: Node, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> bool:
        probe = Node(
            node.op_type,
            node.name,
            map(_with_layout, node.inputs, inputs),
            map(_with_layout, node.outputs, outputs),
            node.attrs,
            opset=node.opset,
            domain=node.domain,
        )
        probe.body, probe.form = node.body, node.form
        if not self._target.supports(probe):
            return False
        self._apply(node, inputs, outputs)
        return True

    def _apply(self, node: Node, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> None:
        for index, (value, layout) in enumerate(zip(node.inputs, inputs, strict=True)):
            if value and value.layout != layout:
                node.set_input(index, self._relaid(value, layout))
        for value, layout in zip(node.outputs, outputs, strict=True):
            if value:
                value.layout = layout

    def _relaid(self, value: Value, layout: Layout) -> Value:
        if value not in self._twins:
            name = self._graph.fresh_name(f"{value.name}/relaid")
            twin = Value(name, value.dtype, value.shape)
            twin.layout, twin.masked, twin.cleaned = layout, value.masked, value.cleaned
            node = Node(
                "Relayout", self._graph.fresh_name(f"{value.name}/Relayout"), [value], [twin]
            )
            self._graph.add(node)
            self._twins[value] = twin
        return self._twins[value]


def _with_layout(value: Value | None, layout: Layout) -> Value | None:
    if value is None:
        return None
    twin = copy_value(value)
    twin.layout = layout
    return twin


def _kind(node: Node) -> str:
    """The operator that decides the node's layout: a fused convolution counts as one."""
    if isinstance(node.form, ChannelShuffle):
        return _SHUFFLE
    if isinstance(node.form, IntegerPool):
        return "AveragePool"
    steps = node.body.nodes() if node.body else []
    return next((step.op_type for step in steps if step.op_type in _CONVOLUTIONS), node.op_type)


def _is_indifferent(node: Node) -> bool:
    return node.op_type in _INDIFFERENT or isinstance(node.form, Elementwise)


def _has_few_channels(image: Value) -> bool:
    channels = image.shape[1] if image.shape and len(image.shape) > 2 else None
    return isinstance(channels, int) and channels <= _FEW_CHANNELS


def _wanted_channels_last(nodes: Sequence[Node]) -> set[Value]:
    """The values that reach a convolution or pool through operators that take any layout."""
    wanted: set[Value] = set()
    for node in reversed(nodes):
        passes_on = _is_indifferent(node) and node.op_type != "Transpose"
        if _kind(node) in _WINDOWED or (passes_on and wanted.intersection(node.outputs)):
            wanted.update(value for value in node.inputs if value)
    return wanted
