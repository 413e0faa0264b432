"""Brings a graph from the builder into the form that an imported one has."""

import numpy as np
import onnx

from gerund.compiler import support
from gerund.compiler.importer import Importer
from gerund.compiler.schemas import find_schema
from gerund.compiler.scope import Scope
from gerund.format.signatures import find_signature
from gerund.format.validation import (
    blaming,
    refuse_if,
    structure_misfit,
    unsupported,
    validate_graph,
)
from gerund.graph import Array, Graph, Node, Value
from gerund.graph.rewriter import Rewriter
from gerund.ops import OPERATORS, effective_type, infer_node
from gerund.ops.core.control import is_control_flow


def adopt_graph(built: Graph, *, reference: bool) -> Graph:
    """A checked and typed copy, without FrameworkOps or operators that ONNX defines by others."""
    graph = built.copy()
    unknown = []
    for node in graph.walk():
        if node.op_type == "FrameworkOp":
            node.op_type = effective_type(node)
            del node.attrs["original_type"]
        schema = None if _is_ours(node) else find_schema(node.op_type, node.opset, node.domain)
        if not _is_ours(node) and not support.is_supported(
            node.op_type, node.domain, node.opset, schema, reference=reference
        ):
            unknown.append((node.domain, node.op_type))
    if unknown:
        raise unsupported(unknown)
    for node in graph.nodes():
        refuse_if(node, structure_misfit(node))
    rewriter = Rewriter(graph)
    contents: dict[Value, Array] = {}
    for node in rewriter.nodes:
        with blaming(node):
            if _is_ours(node):
                infer_node(node, contents)
            else:
                _import_node(rewriter, node, reference)
    validate_graph(graph)
    return graph


def _is_ours(node: Node) -> bool:
    return is_control_flow(node) or (node.domain, node.op_type) in OPERATORS


def _import_node(rewriter: Rewriter, node: Node, reference: bool) -> None:
    """The importer knows function bodies and reference operators, so the node goes through it."""
    scope = Scope(Graph(), {node.domain: node.opset})
    given = list(dict.fromkeys(value for value in node.inputs if value))
    for value in given:
        twin = Value(value.name, value.dtype, value.shape, value.constant)
        scope.define(value.name, scope.graph.add_input(twin))
    names = [[value.name if value else "" for value in v] for v in (node.inputs, node.outputs)]
    proto = onnx.helper.make_node(node.op_type, names[0], names[1], node.name, domain=node.domain)
    signature = find_signature(node.op_type, node.domain, node.opset)
    for key, kind in signature.attributes.items() if signature else ():
        if (setting := node.attrs.get(key)) is None:
            continue
        if isinstance(setting, np.ndarray):
            setting = onnx.numpy_helper.from_array(setting)
        elif kind.startswith("float"):
            setting = np.asarray(setting, float).tolist()
        wanted = getattr(onnx.AttributeProto, kind.upper())
        proto.attribute.append(onnx.helper.make_attribute(key, setting, attr_type=wanted))
    Importer([*names[0], *names[1], node.name], (), None, reference).add_node(scope, proto)
    for index, name in enumerate(names[1]):
        scope.graph.set_output(str(index), scope.values.get(name) or Value(""))
    rewriter.inline(node, scope.graph, given)
    for output in filter(None, node.outputs):
        if output.producer:
            infer_node(output.producer)
