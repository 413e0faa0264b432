"""Reads an ONNX model into a plain form, and writes a changed copy of it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from gerund.compiler import onnx_file
from gerund.compiler.schemas import standard_domain
from gerund.compiler.tensors import TensorReader
from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph

# From this version, an initializer need not be an input too.
_OLDEST_IR_VERSION = 4
# What one protobuf message can hold, less room for the graph.
_MOST_WEIGHT_BYTES = 2**31 - 2**26


class Source:
    """A model whose nodes are in order, and whose constants are all in `constants`."""

    def __init__(self, path: Path) -> None:
        model = onnx_file.read_onnx(path)
        onnx_file.check_text(model)
        reader, graph = TensorReader(path.parent), model.graph
        self.names = list(onnx_file.all_names(graph))
        self.constants = {tensor.name: reader.dense(tensor) for tensor in graph.initializer}
        self.constants |= {t.values.name: reader.sparse(t) for t in graph.sparse_initializer}
        if (size := sum(array.nbytes for array in self.constants.values())) > _MOST_WEIGHT_BYTES:
            message = f"{path} has {size:,} bytes of weights; tune takes {_MOST_WEIGHT_BYTES:,}"
            raise GerundError(Code.UNSUPPORTED, message)
        self.opset = next(
            (o.version for o in model.opset_import if not standard_domain(o.domain)), 1
        )
        self.nodes: list[onnx.NodeProto] = []
        # Others read these by name: the caller, or a subgraph.
        self.exposed = {output.name for output in graph.output}
        self.exposed.update(name for n in graph.node for name in onnx_file.read_by_subgraphs(n))
        originals: dict[str, str] = {}
        for node in onnx_file.in_dependency_order(graph.node):
            node.input[:] = [originals.get(name, name) for name in node.input]
            kind = "" if standard_domain(node.domain) else node.op_type
            if kind == "Constant" and [a.name for a in node.attribute] == ["value"]:
                self.constants[node.output[0]] = reader.dense(node.attribute[0].t)
            elif (
                kind == "Identity"
                and node.input[0] in self.constants
                and node.output[0] not in self.exposed
            ):
                # PyTorch stores equal weights once in this way.
                originals[node.output[0]] = node.input[0]
            else:
                self.nodes.append(_copy(node))
        inputs = [_copy(info) for info in graph.input if info.name not in self.constants]
        for field in ("node", "initializer", "sparse_initializer", "value_info", "input"):
            graph.ClearField(field)
        graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, _OLDEST_IR_VERSION)
        self.shell: onnx.ModelProto = _copy(model)


class Rewrite:
    """A copy of the source, to which the nodes are added in order."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._nodes: list[onnx.NodeProto] = []
        self._constants = dict(source.constants)
        self._names = Graph()
        for name in source.names:
            self._names.reserve_name(name)

    def fresh_name(self, wanted: str) -> str:
        return self._names.fresh_name(wanted)

    def constant(self, wanted: str, array: Array) -> str:
        self._constants[name := self.fresh_name(wanted)] = array
        return name

    def keep(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """Add a copy of the node, which the caller may change."""
        self._nodes.append(_copy(node))
        return self._nodes[-1]

    def add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        name = self.fresh_name(f"{output}/{op_type}")
        self.keep(helper.make_node(op_type, inputs, [output], name, **attributes))
        return output

    def finish(self) -> onnx.ModelProto:
        """The model, without the constants that nothing reads."""
        model: onnx.ModelProto = _copy(self._source.shell)
        model.graph.node.extend(self._nodes)
        read = self._source.exposed | {name for node in self._nodes for name in node.input}
        used = ((name, array) for name, array in self._constants.items() if name in read)
        model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in used)
        return model


def unchanged(source: Source) -> onnx.ModelProto:
    rewrite = Rewrite(source)
    for node in source.nodes:
        rewrite.keep(node)
    return rewrite.finish()


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: helper.get_attribute_value(a) for a in node.attribute}


def float32_bytes(tensors: Iterable[onnx.TensorProto]) -> int:
    return sum(len(t.raw_data) for t in tensors if t.data_type == onnx.TensorProto.FLOAT)


def _copy(message: Any) -> Any:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
