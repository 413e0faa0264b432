"""What the `onnx` package knows about an operator: its function body and output types."""

from collections.abc import Sequence

import onnx
from onnx import defs, numpy_helper, shape_inference

from gerund.compiler.tensors import named_dtype, require_tensor, type_proto
from gerund.errors import Code, GerundError
from gerund.graph import Node, Symbol, Value

_LARGEST_SHOWN_TO_INFERENCE = 64


def standard_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def find_schema(op_type: str, opset: int, domain: str) -> defs.OpSchema | None:
    """Some exporters use an operator before the opset that has it; those get its newest form."""
    if defs.has(op_type, opset, domain):
        return defs.get_schema(op_type, opset, domain)
    return defs.get_schema(op_type, domain) if defs.has(op_type, domain) else None


def has_function(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def function_body(
    schema: defs.OpSchema, opset: int, proto: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    """The operator in terms of others, with its attribute defaults, if ONNX defines it so."""
    if not has_function(schema):
        return None
    dependent: list[int] = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    versions: list[int] = dependent or schema.function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=min(versions))
    if dependent:
        types = [type_proto(value).SerializeToString() for value in inputs]
        serialised = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, proto.SerializeToString(), types
        )
    else:
        serialised = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    function = onnx.FunctionProto.FromString(serialised)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function if function.node else None


def type_outputs(node: Node, proto: onnx.NodeProto, schema: defs.OpSchema) -> None:
    """Give a reference operator's outputs their dtype and rank. Only running it tells the sizes."""
    named = {name: value for name, value in zip(proto.input, node.inputs, strict=False) if value}
    data = {
        name: numpy_helper.from_array(value.constant)
        for name, value in named.items()
        if value.constant is not None and value.constant.size <= _LARGEST_SHOWN_TO_INFERENCE
    }
    try:
        inferred = shape_inference.infer_node_outputs(
            schema,
            proto,
            {name: type_proto(value) for name, value in named.items()},
            data,
            opset_imports=[onnx.helper.make_opsetid(node.domain, node.opset)],
        )
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise GerundError(Code.INVALID_MODEL, f"{node}: {error}") from error
    by_parameter = {f.type_str: v for f, v in zip(schema.inputs, node.inputs, strict=False) if v}
    for index, (name, value) in enumerate(zip(proto.output, node.outputs, strict=False)):
        if value is None:
            continue
        declared = inferred.get(name, onnx.TypeProto())
        if not declared.tensor_type.elem_type:
            require_tensor(str(node), declared)
            formal = schema.outputs[min(index, len(schema.outputs) - 1)]
            declared = type_proto(by_parameter.get(formal.type_str))
            declared.tensor_type.ClearField("shape")
        value.dtype = named_dtype(str(node), declared.tensor_type.elem_type)
        if declared.tensor_type.HasField("shape"):
            value.shape = tuple(Symbol.unknown() for _ in declared.tensor_type.shape.dim)
