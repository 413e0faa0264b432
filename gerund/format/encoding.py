"""A compiled model as a header message and the arrays that follow it."""

from typing import Any

import numpy as np
import xxhash

from gerund.errors import Code, GerundError
from gerund.format.generated import gem_pb2
from gerund.format.model import CompiledModel
from gerund.format.text import encode_text
from gerund.graph import Array, Graph, Node, Symbol, Value
from gerund.graph.containers import is_container
from gerund.graph.dtypes import ONNX_NUMBERS, STRING

ALIGNMENT = 64


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def encode(model: CompiledModel) -> tuple[gem_pb2.Model, list[Array]]:
    """The header, and the bytes of each distinct array in the order of their offsets."""
    encoder = _Encoder()
    header = encoder.header
    header.optimised = encoder.graph(model.graph)
    header.source = encoder.graph(model.source)
    header.optimisation = model.optimisation
    for shapes in model.shapes:
        inputs = [gem_pb2.InputShape(name=name, sizes=sizes) for name, sizes in shapes.items()]
        header.shapes.add(inputs=inputs)
    if model.text:
        header.text.CopyFrom(encode_text(model.text))
    return header, encoder.blobs


class _Encoder:
    def __init__(self) -> None:
        self.header = gem_pb2.Model()
        self.blobs: list[Array] = []
        self._size = 0
        # By the hash of its bytes: a blob and its offset.
        self._placed: dict[bytes, tuple[Array, int]] = {}
        self._tensors: dict[tuple[object, ...], int] = {}
        # The two graphs share most arrays, which need hashing only once.
        self._seen: dict[int, int] = {}

    def graph(self, graph: Graph) -> int:
        message = gem_pb2.Graph(name=graph.name)
        values = {value: index for index, value in enumerate(graph.values())}
        for value in values:
            self._value(message.values.add(), value)
        nodes = {node: index for index, node in enumerate(graph.nodes())}
        for node in nodes:
            self._node(message.nodes.add(), node, values, nodes)
        for value in graph.inputs:
            default = graph.defaults.get(value.name)
            tensor = None if default is None else self._tensor(default)
            message.inputs.add(value=values[value], default_tensor=tensor)
        for name, value in graph.outputs.items():
            message.outputs.add(name=name, value=values[value])
        self.header.graphs.append(message)
        return len(self.header.graphs) - 1

    def _value(self, message: gem_pb2.Value, value: Value) -> None:
        message.name = value.name
        message.aliases.extend(value.aliases)
        if value.constant is not None:
            message.constant = self._tensor(value.constant)
            return
        if is_container(value):
            # Reading infers its type.
            return
        message.dtype = 0 if value.dtype is None else ONNX_NUMBERS[value.dtype]
        if value.shape is not None:
            message.shape.SetInParent()
        for dim in value.shape or ():
            if isinstance(dim, Symbol):
                message.shape.dimensions.add(name=dim.name)
            else:
                message.shape.dimensions.add(size=dim if 0 <= dim < 2**63 else None)

    def _node(
        self, message: gem_pb2.Node, node: Node, values: dict[Value, int], nodes: dict[Node, int]
    ) -> None:
        if node.body:
            raise GerundError(Code.INVALID_ARGUMENT, f"{node} is fused, and cannot be stored")
        message.name, message.op_type = node.name, node.op_type
        message.domain, message.opset = node.domain, node.opset
        message.inputs.extend(values[value] if value else -1 for value in node.inputs)
        message.outputs.extend(values[value] if value else -1 for value in node.outputs)
        message.control_inputs.extend(nodes[earlier] for earlier in node.control_inputs)
        if noted := node.noted_provenance:
            message.provenance.module, message.provenance.source = noted
        for name, setting in node.attrs.items():
            message.attributes.add(name=name, setting=self._setting(setting))

    def _setting(self, setting: Any) -> gem_pb2.Setting:
        match setting:
            case int():
                return gem_pb2.Setting(integer=int(setting))
            case float():
                return gem_pb2.Setting(real=setting)
            case str():
                return gem_pb2.Setting(text=setting)
            case np.ndarray():
                return gem_pb2.Setting(tensor=self._tensor(setting))
            case Graph():
                return gem_pb2.Setting(graph=self.graph(setting))
        return gem_pb2.Setting(list=gem_pb2.SettingList(items=map(self._setting, setting)))

    def _tensor(self, array: Array) -> int:
        if id(array) not in self._seen and array.dtype == STRING:
            self._seen[id(array)] = len(self.header.tensors)
            texts = array.ravel().tolist()
            self.header.tensors.add(dtype=ONNX_NUMBERS[STRING], sizes=array.shape, strings=texts)
        elif id(array) not in self._seen:
            key = (ONNX_NUMBERS[array.dtype], array.shape, self._offset(array))
            if key not in self._tensors:
                self._tensors[key] = len(self.header.tensors)
                self.header.tensors.add(dtype=key[0], sizes=key[1], offset=key[2])
            self._seen[id(array)] = self._tensors[key]
        return self._seen[id(array)]

    def _offset(self, array: Array) -> int:
        blob = np.ravel(array).view(np.uint8)
        digest = xxhash.xxh3_128_digest(blob.data)
        earlier, offset = self._placed.get(digest, (None, 0))
        # The hash is quick, but a model could be made to collide in it.
        if earlier is None or not np.array_equal(earlier, blob):
            offset = self._size
            self._placed[digest] = blob, offset
            self._size += aligned(blob.size)
            self.blobs.append(blob)
        return offset
