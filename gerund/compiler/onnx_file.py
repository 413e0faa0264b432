"""Reads an ONNX file, and walks its messages."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from gerund.compiler.lfs import refuse_lfs_pointer
from gerund.errors import Code, GerundError
from gerund.format.gem import file_error

_LARGEST_MESSAGE = 2**31


def read_onnx(path: Path) -> onnx.ModelProto:
    """The model, with its external weights left in their files."""
    refuse_lfs_pointer(path)
    try:
        if path.stat().st_size >= _LARGEST_MESSAGE:
            raise DecodeError
        model = onnx.ModelProto.FromString(path.read_bytes())
    except OSError as error:
        raise file_error("read", path, error) from error
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not (model.opset_import or 0 < model.ir_version < 3):
        raise GerundError(Code.INVALID_MODEL, f"{str(path)!r} is truncated or not an ONNX model")
    return model


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def external_locations(model: onnx.ModelProto) -> set[str]:
    """The files inside the model's folder that hold its tensors."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in all_nodes(nodes) for attribute in node.attribute]
    attributes += [default for function in model.functions for default in function.attribute_proto]
    graphs = [model.graph, *(a.g for a in attributes if a.HasField("g"))]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    sparse += [a.sparse_tensor for a in attributes if a.HasField("sparse_tensor")]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [a.t for a in attributes if a.HasField("t")]
    tensors += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return {e.value for e in entries if e.key == "location" and is_inside_folder(e.value)}


def is_inside_folder(location: str) -> bool:
    relative = PurePosixPath(location)
    return bool(location) and not relative.is_absolute() and ".." not in relative.parts


def given_names(graph: onnx.GraphProto) -> list[str]:
    """The names of inputs and initializers."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return [*(v.name for v in graph.input), *(t.name for t in (*graph.initializer, *sparse))]


def all_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from given_names(graph)
    for node in all_nodes(graph.node):
        yield node.name
        yield from node.output
        for subgraph in subgraphs(node):
            yield from given_names(subgraph)


def check_text(model: onnx.ModelProto) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes, without complaint."""
    graphs = [model.graph]
    names = [name for f in model.functions for name in (*f.input, *f.output)]
    for node in all_nodes([*model.graph.node, *(n for f in model.functions for n in f.node)]):
        graphs += subgraphs(node)
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
        names += [attribute.name for attribute in node.attribute]
    names += [name for graph in graphs for name in (graph.name, *given_names(graph))]
    for name in names:
        if type(name) is not str:
            raise GerundError(Code.INVALID_MODEL, f"the name {name!r} is not valid UTF-8")


def in_dependency_order(nodes: Sequence[onnx.NodeProto]) -> Sequence[onnx.NodeProto]:
    """ONNX asks for this order, but graph editors often append nodes at the end."""
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = {
        index: [producer[name] for name in _names_read(node) if name in producer]
        for index, node in enumerate(nodes)
    }
    if all(earlier < index for index, needed in needs.items() for earlier in needed):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = nodes[error.args[1][0]]
        message = f"the graph has a cycle through {node.op_type} {node.name or node.output[0]!r}"
        raise GerundError(Code.INVALID_MODEL, message) from None


def _names_read(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *read_by_subgraphs(node)]


def read_by_subgraphs(node: onnx.NodeProto) -> Iterator[str]:
    """The names that the node's subgraphs take from the graphs around them."""
    for graph in subgraphs(node):
        own = {*given_names(graph), *(name for inner in graph.node for name in inner.output)}
        read = [name for inner in graph.node for name in _names_read(inner)]
        yield from (name for name in (*read, *(v.name for v in graph.output)) if name not in own)
