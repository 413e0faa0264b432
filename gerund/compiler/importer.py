"""Turns an ONNX model into a typed graph of operators that Gerund can run."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from gerund.compiler import contrib, old_forms, onnx_file, schemas, support
from gerund.compiler.export_metadata import read_provenance
from gerund.compiler.scope import Scope
from gerund.compiler.tensors import TensorReader, declared_dtype, declared_shape
from gerund.errors import Code, GerundError
from gerund.format import validation
from gerund.format.signatures import find_signature
from gerund.format.validation import DEEPEST_NESTING, blaming, refuse_if, unsupported
from gerund.graph import Array, Graph, Node, Symbol, Value
from gerund.graph.containers import container_of, is_container
from gerund.graph.dtypes import BOOL, FLOAT32, INT64, STRING
from gerund.graph.ir import NEWEST_OPSET
from gerund.graph.provenance import Provenance, module_in_name
from gerund.ops import infer_node
from gerund.ops.classical.attributes import pack_lists
from gerund.ops.core.control import is_control_flow
from gerund.ops.core.reference import has_reference

_MOST_NODES = 1_000_000


def import_model(model: onnx.ModelProto, folder: Path | None, *, reference: bool = True) -> Graph:
    """`folder` is where external weights lie; `reference` allows `onnx.reference` kernels."""
    if not model.graph.output:
        raise GerundError(Code.INVALID_MODEL, "the model has no outputs")
    opsets = {"": 1, **_opsets(model.opset_import)}
    onnx_file.check_text(model)
    importer = Importer(onnx_file.all_names(model.graph), model.functions, folder, reference)
    scope = Scope(Graph(model.graph.name or "graph"), opsets)
    importer.check_operators(model.graph.node, opsets)
    initializers = importer.initializers(model.graph)
    for info in model.graph.input:
        if info.name in initializers and model.ir_version < 4:
            continue
        dtype = declared_dtype(f"input {info.name!r}", info.type)
        value = Value(info.name, dtype, declared_shape(info.type))
        scope.define(info.name, scope.graph.add_input(value))
        if info.name in initializers:
            scope.graph.defaults[info.name] = initializers.pop(info.name)
    validation.check_inputs(scope.graph)
    importer.fill(scope, model.graph, initializers)
    return scope.graph


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {schemas.standard_domain(entry.domain): entry.version for entry in imports}
    for domain, version in opsets.items():
        newest = 2**31 - 1 if domain else NEWEST_OPSET
        if not (0 if domain else 1) <= version <= newest:
            message = f"the model uses opset {version}; the newest supported is {newest}"
            raise GerundError(Code.UNSUPPORTED, message)
    return opsets


def _provenance(scope: Scope, proto: onnx.NodeProto) -> Provenance | None:
    """None where the node's name tells all. One with no name goes by its output's."""
    if noted := read_provenance(proto) or scope.provenance:
        return noted
    module = "" if proto.name else module_in_name("".join(proto.output[:1]))
    return Provenance(module) if module else None


def _carry_as_optionals(loop: Node, names: Graph) -> list[Node]:
    """A body may take an optional and return its content, but a carried value has one type.

    So the body wraps its result. Returns the nodes that unwrap the loop's outputs again.
    """
    body: Graph = loop.attrs["body"]
    carried = body.inputs[2 : len(body.inputs) - loop.attrs["captures"]]
    openers = []
    for index, (name, new) in enumerate(list(body.outputs.items())[1 : 1 + len(carried)]):
        if new.dtype is None or carried[index].dtype != container_of("optional", new.dtype):
            continue
        wrapped = Value(names.fresh_name(f"{new.name}/optional"))
        body.add(Node("Optional", wrapped.name, [new], [wrapped]))
        body.set_output(name, wrapped)
        if index < len(loop.outputs) and (result := loop.outputs[index]):
            last = loop.outputs[index] = Value(names.fresh_name(f"{result.name}/optional"))
            openers.append(Node("OptionalGetElement", last.name, [last], [result]))
    return openers


class Importer:
    """Adds ONNX nodes to graphs. The names that it makes differ from all `taken` ones."""

    def __init__(
        self,
        taken: Iterable[str],
        functions: Iterable[onnx.FunctionProto],
        folder: Path | None,
        reference: bool,
    ) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._tensors = TensorReader(folder)
        self._reference = reference
        self._schema = cache(schemas.find_schema)
        self._node_names: set[str] = set()
        self._names = Graph()
        for name in taken:
            self._names.reserve_name(name)

    def check_operators(self, nodes: Sequence[onnx.NodeProto], opsets: Mapping[str, int]) -> None:
        """Refuse every unknown operator in one error, before any other work."""
        unknown, seen, pending = [], set(), [(nodes, opsets)]
        while pending:
            nodes, opsets = pending.pop()
            for node in onnx_file.all_nodes(nodes):
                if (key := (node.domain, node.op_type, node.overload)) in seen:
                    continue
                seen.add(key)
                if function := self._functions.get(key):
                    pending.append((function.node, {**opsets, **_opsets(function.opset_import)}))
                    continue
                domain = schemas.standard_domain(node.domain)
                opset = opsets.get(domain, 1)
                schema = self._schema(node.op_type, opset, domain)
                if (domain, node.op_type) not in contrib.EXPANSIONS and not support.is_supported(
                    node.op_type, domain, opset, schema, reference=self._reference
                ):
                    unknown.append((domain, node.op_type))
        if unknown:
            raise unsupported(unknown)

    def initializers(self, proto: onnx.GraphProto) -> dict[str, Array]:
        dense = {tensor.name: self._tensors.dense(tensor) for tensor in proto.initializer}
        return dense | {t.values.name: self._tensors.sparse(t) for t in proto.sparse_initializer}

    def fill(self, scope: Scope, proto: onnx.GraphProto, constants: Mapping[str, Array]) -> None:
        """Add the constants, nodes and outputs to a graph that has its inputs."""
        for name, array in constants.items():
            scope.define(name, Value(self._value_name(scope, name), constant=array))
        self._add_nodes(scope, proto.node)
        for info in proto.output:
            value = scope.find(info.name, "an output")
            if value is None:
                raise GerundError(Code.INVALID_MODEL, "an output has no name")
            # A subgraph's outputs count by position, so each needs a name of its own.
            repeated = scope.outer and value.name in scope.graph.outputs
            name = self._names.fresh_name(value.name) if repeated else value.name
            scope.graph.set_output(name, value)

    def _add_nodes(self, scope: Scope, nodes: Sequence[onnx.NodeProto]) -> None:
        if scope.depth > DEEPEST_NESTING:
            message = f"functions and subgraphs nest more than {DEEPEST_NESTING} deep"
            raise GerundError(Code.INVALID_MODEL, message)
        for node in onnx_file.in_dependency_order(nodes):
            self.add_node(scope, scope.with_arguments(node))

    def add_node(self, scope: Scope, proto: onnx.NodeProto) -> None:
        name = self._node_name(scope, proto)
        what = f"{proto.op_type} {name!r}"
        inputs = [scope.find(input_name, what) for input_name in proto.input]
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            return self._inline(scope, name, proto, inputs, function)
        domain = schemas.standard_domain(proto.domain)
        opset = scope.opsets.get(domain, 1)
        schema = self._schema(proto.op_type, opset, domain)
        if signature := find_signature(proto.op_type, domain, opset):
            kinds = {a.name: a.AttributeType.Name(a.type).lower() for a in proto.attribute}
            refuse_if(what, signature.misfit(inputs, len(proto.output), kinds))
            refuse_if(what, signature.type_misfit(inputs))
        with blaming(what):
            function = None if domain else old_forms.upgraded(proto, opset, inputs)
        if function:
            return self._inline(scope, name, proto, inputs, function)
        built_in = support.is_built_in(proto.op_type, domain)
        if built_in and proto.op_type == "Constant":
            array = self._constant(what, proto)
            value = Value(self._value_name(scope, proto.output[0]), constant=array)
            return scope.define(proto.output[0], value)
        if not built_in:
            with blaming(what):
                function = (
                    schemas.function_body(schema, opset, proto, inputs)
                    if schema
                    else contrib.expansion(domain, proto, inputs)
                )
            if function:
                return self._inline(scope, name, proto, inputs, function)
            if not (self._reference and has_reference(proto.op_type, domain, opset)):
                if schema and schemas.has_function(schema):
                    given = ", ".join(map(repr, filter(None, inputs)))
                    raise GerundError(
                        Code.UNSUPPORTED,
                        f"{what}: ONNX cannot expand it unless more sizes are fixed; "
                        f"its inputs are {given}",
                    )
                raise unsupported([(domain, proto.op_type)])
        outputs = [Value(self._value_name(scope, n)) if n else None for n in proto.output]
        node = Node(proto.op_type, name, inputs, outputs, opset=opset, domain=domain)
        node.noted_provenance = _provenance(scope, proto)
        with blaming(what):
            self._complete(scope, node, proto)
            if schema and not built_in:
                schemas.type_outputs(node, proto, schema)
            refuse_if(node, validation.structure_misfit(node) if node.subgraphs else None)
            openers = _carry_as_optionals(node, self._names) if node.op_type == "Loop" else []
            for added in (node, *openers):
                infer_node(scope.graph.add(added), scope.contents)
            refuse_if(node, validation.type_misfit(node) if node.subgraphs else None)
        for output_name, output in zip(proto.output, outputs, strict=True):
            if output:
                scope.define(output_name, output)

    def _complete(self, scope: Scope, node: Node, proto: onnx.NodeProto) -> None:
        """Give the node its attributes, and as further inputs what its subgraphs capture."""
        inner_scopes = []
        for attribute in proto.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH and is_control_flow(node):
                inner_scopes.append(self._subgraph(scope, node, proto, attribute.g))
                node.attrs[attribute.name] = inner_scopes[-1].graph
            elif attribute.type == onnx.AttributeProto.TYPE_PROTO and node.op_type == "Optional":
                item = attribute.tp.sequence_type.elem_type
                node.attrs["of_sequence"] = int(attribute.tp.HasField("sequence_type"))
                tensor = (item if node.attrs["of_sequence"] else attribute.tp).tensor_type
                node.attrs["element_type"] = tensor.elem_type
            else:
                node.attrs[attribute.name] = self._tensors.attribute(attribute)
        pack_lists(node)
        if not is_control_flow(node):
            return
        captured = list(dict.fromkeys(v for inner in inner_scopes for v in inner.captures))
        for inner in inner_scopes:
            for outer in captured:
                unused = outer not in inner.captures
                inner.graph.add_input(
                    Value(inner.graph.fresh_name(outer.name)) if unused else inner.captures[outer]
                )
        node.inputs += captured
        node.attrs["captures"] = len(captured)

    def _subgraph(
        self, scope: Scope, node: Node, caller: onnx.NodeProto, proto: onnx.GraphProto
    ) -> Scope:
        inner = scope.nested(proto.name or node.name)
        constants = self.initializers(proto)
        declared = [info for info in proto.input if info.name not in constants]
        wanted = 0 if node.op_type == "If" else len(node.inputs)
        if len(declared) != wanted:
            raise ValueError(f"its subgraph has {len(declared)} inputs and needs {wanted}")
        scanned = next((a.i for a in caller.attribute if a.name == "num_scan_inputs"), 0)
        for position, info in enumerate(declared):
            value = Value(self._value_name(inner, info.name))
            if node.op_type == "Loop" and position < 2:
                value.dtype = (INT64, BOOL)[position]
                value.shape = (1,) * len(declared_shape(info.type) or ())
            else:
                outer = node.input(position)
                value.dtype = outer.dtype
                if outer.rank is not None and not is_container(outer):
                    rank = outer.rank - (position >= wanted - scanned)
                    value.shape = tuple(Symbol.unknown() for _ in range(rank))
            inner.define(info.name, inner.graph.add_input(value))
        self.fill(inner, proto, constants)
        return inner

    def _inline(
        self,
        scope: Scope,
        name: str,
        call: onnx.NodeProto,
        inputs: Sequence[Value | None],
        function: onnx.FunctionProto,
    ) -> None:
        what = f"{call.op_type} {name!r}"
        if len(inputs) > len(function.input) or any(call.output[len(function.output) :]):
            raise GerundError(Code.INVALID_MODEL, f"{what} does not fit its function's signature")
        pairs = zip(function.output, call.output, strict=False)
        wanted = [(inner, outer, self._value_name(scope, outer)) for inner, outer in pairs if outer]
        # SequenceMap's function holds the caller's subgraph, which may read what lies around it.
        around = {read: scope.find(read, what) for read in onnx_file.read_by_subgraphs(call)}
        arguments = dict(zip(function.input, inputs, strict=False))
        body = Scope(
            scope.graph,
            {**scope.opsets, **_opsets(function.opset_import)},
            values=around | dict.fromkeys(function.input) | arguments,
            contents=scope.contents,
            prefix=f"{name}/",
            arguments={a.name: a for a in (*function.attribute_proto, *call.attribute)},
            results={inner: final for inner, _, final in wanted},
            provenance=_provenance(scope, call) or Provenance(module_in_name(call.name)),
            depth=scope.depth + 1,
        )
        self._add_nodes(body, function.node)
        for position, (inner, outer, final) in enumerate(wanted):
            value = body.find(inner, what)
            if value is None:
                raise GerundError(Code.INVALID_MODEL, f"{what} does not compute {outer!r}")
            if value.name != final:
                copy = Node("Identity", self._names.fresh_name(name), [value], [Value(final)])
                copy.noted_provenance = body.provenance
                infer_node(scope.graph.add(copy), scope.contents)
                value = copy.output
            if position == 0 and value.producer:
                value.producer.name = name
                scope.graph.reserve_name(name)
            scope.define(outer, value)

    def _constant(self, what: str, proto: onnx.NodeProto) -> Array:
        if len(proto.attribute) != 1:
            raise GerundError(Code.INVALID_MODEL, f"{what} needs exactly one attribute")
        with blaming(what):
            kind, value = proto.attribute[0].name, self._tensors.attribute(proto.attribute[0])
        if isinstance(value, np.ndarray):
            return value
        if "string" in kind:
            return np.array(value, STRING)
        return np.array(value, INT64 if "int" in kind else FLOAT32)

    def _value_name(self, scope: Scope, name: str) -> str:
        if not scope.prefix:
            return name
        return scope.results.get(name) or self._names.fresh_name(scope.prefix + name)

    def _node_name(self, scope: Scope, proto: onnx.NodeProto) -> str:
        if len(self._node_names) >= _MOST_NODES:
            raise GerundError(Code.RESOURCE_EXHAUSTED, f"the model has over {_MOST_NODES} nodes")
        name = proto.name
        if not name or scope.prefix or name in self._node_names:
            hint = name or "_".join([proto.op_type, *proto.output[:1]])
            name = self._names.fresh_name(scope.prefix + hint)
        self._node_names.add(name)
        return name
