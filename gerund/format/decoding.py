"""A header message and its weights as a compiled model. Nothing in either is trusted."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from gerund.errors import Code
from gerund.format.encoding import ALIGNMENT
from gerund.format.generated import gem_pb2
from gerund.format.model import CompiledModel
from gerund.format.text import decode_text
from gerund.format.validation import check_shape_set, validate_graph
from gerund.graph import Array, Dim, Graph, Node, Symbol, Value
from gerund.graph.dtypes import STRING, from_onnx
from gerund.graph.provenance import Provenance

_Item = TypeVar("_Item")
_DEEPEST_LIST = 8
# Reading an array this small in a mapped file would bring in far more of its neighbours.
LARGEST_SMALL_BYTES = 16 * 1024


def decode(header: gem_pb2.Model, weights: memoryview) -> CompiledModel:
    """Raises `GerundError`, or `ValueError` for a header that contradicts itself."""
    decoder = _Decoder(_tensors(header, weights))
    for index, message in enumerate(header.graphs):
        decoder.unclaimed[index] = decoder.graph(message)
    graph, source = decoder.claim(header.optimised), decoder.claim(header.source)
    validate_graph(graph)
    validate_graph(source)
    if _interface(graph) != _interface(source):
        raise ValueError("its optimised and source graphs differ in their inputs or outputs")
    shapes = [{entry.name: tuple(entry.sizes) for entry in s.inputs} for s in header.shapes]
    for shape_set in shapes:
        check_shape_set(graph, shape_set, Code.INVALID_MODEL)
    text = decode_text(header.text) if header.HasField("text") else None
    return CompiledModel(graph, source, header.optimisation, shapes, text=text)


def _interface(graph: Graph) -> object:
    outputs = [(name, value.dtype) for name, value in graph.outputs.items()]
    return list(map(repr, graph.inputs)), list(graph.defaults), outputs


def _tensors(header: gem_pb2.Model, weights: memoryview) -> list[Array]:
    """The file's tensors. Large ones are mapped, and small ones copied.

    Reading a bias in place would bring back into memory the pages of the weights around it, which
    were dropped after packing.
    """
    tensors = [_tensor(message, weights) for message in header.tensors]
    small = [
        index
        for index, array in enumerate(tensors)
        if array.nbytes <= LARGEST_SMALL_BYTES and array.dtype != STRING
    ]
    # Tensors that overlap could otherwise multiply the file's size.
    if sum(tensors[index].nbytes for index in small) <= len(weights):
        for index in small:
            tensors[index] = _aligned_copy(tensors[index])
    return tensors


def _aligned_copy(array: Array) -> Array:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy: Array = np.ndarray(array.shape, array.dtype, memory, -memory.ctypes.data % ALIGNMENT)
    copy[...] = array
    copy.flags.writeable = False
    return copy


def _tensor(message: gem_pb2.Tensor, weights: memoryview) -> Array:
    dtype, count = from_onnx(message.dtype), math.prod(message.sizes[:65])
    if dtype == STRING:
        strings = np.array(list(message.strings), STRING).reshape(tuple(message.sizes))
        strings.flags.writeable = False
        return strings
    if message.offset % ALIGNMENT or message.offset + count * dtype.itemsize > len(weights):
        raise ValueError(f"the tensor at offset {message.offset} is misaligned or past the end")
    return np.frombuffer(weights, dtype, count, message.offset).reshape(tuple(message.sizes))


def _item(items: Sequence[_Item], index: int, kind: str) -> _Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {kind} {index} where there are {len(items)}")
    return items[index]


def _dimension(message: gem_pb2.Dimension) -> Dim:
    if message.HasField("size") and message.size < 2**63:
        return message.size
    return Symbol.named(message.name) if message.name else Symbol.unknown()


class _Decoder:
    def __init__(self, tensors: list[Array]) -> None:
        self._tensors = tensors
        self.unclaimed: dict[int, Graph] = {}

    def claim(self, index: int) -> Graph:
        if index not in self.unclaimed:
            raise ValueError(f"graph {index} is missing, out of order or used twice")
        return self.unclaimed.pop(index)

    def graph(self, message: gem_pb2.Graph) -> Graph:
        graph = Graph(message.name)
        computed = {index for node in message.nodes for index in node.outputs}
        values = [self._value(value, i in computed) for i, value in enumerate(message.values)]
        for name in (name for value in values for name in (value.name, *value.aliases)):
            graph.reserve_name(name)
        for entry in message.inputs:
            value = graph.add_input(_item(values, entry.value, "value"))
            if entry.HasField("default_tensor"):
                graph.defaults[value.name] = _item(self._tensors, entry.default_tensor, "tensor")
        defined = {*graph.inputs, *(value for value in values if value.constant is not None)}
        nodes: list[Node] = []
        for node in message.nodes:
            nodes.append(graph.add(self._node(node, values, nodes, defined)))
        for output in message.outputs:
            graph.set_output(output.name, _item(values, output.value, "value"))
        if len(graph.outputs) != len(message.outputs) or len(set(graph.inputs)) < len(graph.inputs):
            raise ValueError(f"graph {graph.name!r} repeats an input or output")
        return graph

    def _value(self, message: gem_pb2.Value, is_computed: bool) -> Value:
        if message.HasField("constant"):
            value = Value(message.name, constant=_item(self._tensors, message.constant, "tensor"))
        else:
            value = Value(message.name, from_onnx(message.dtype) if message.dtype else None)
            if message.HasField("shape") and is_computed:
                # Inference replaces the type, except a reference operator's, which has no sizes.
                value.shape = tuple(Symbol.unknown() for _ in message.shape.dimensions)
            elif message.HasField("shape"):
                value.shape = tuple(map(_dimension, message.shape.dimensions))
        value.aliases = list(message.aliases)
        return value

    def _node(
        self, message: gem_pb2.Node, values: list[Value], earlier: list[Node], defined: set[Value]
    ) -> Node:
        inputs, outputs = (
            [None if index == -1 else _item(values, index, "value") for index in indices]
            for indices in (message.inputs, message.outputs)
        )
        attrs = {entry.name: self._setting(entry.setting, 0) for entry in message.attributes}
        node = Node(message.op_type, message.name, inputs, outputs, attrs, opset=message.opset)
        node.domain = message.domain
        if message.HasField("provenance"):
            node.noted_provenance = Provenance(message.provenance.module, message.provenance.source)
        if not defined.issuperset(filter(None, inputs)):
            raise ValueError(f"{node} reads a value that no earlier node computes")
        for value in filter(None, outputs):
            if value in defined:
                raise ValueError(f"{node} computes {value.name!r}, which already exists")
            defined.add(value)
        for index in message.control_inputs:
            node.run_after(_item(earlier, index, "earlier node"))
        return node

    def _setting(self, message: gem_pb2.Setting, depth: int) -> Any:
        match message.WhichOneof("kind"):
            case "integer" | "real" | "text" as kind:
                return getattr(message, kind)
            case "tensor":
                return _item(self._tensors, message.tensor, "tensor")
            case "graph" if not depth:
                return self.claim(message.graph)
            case "list" if depth < _DEEPEST_LIST:
                return [self._setting(item, depth + 1) for item in message.list.items]
        raise ValueError("an attribute is empty or nested too deeply")
