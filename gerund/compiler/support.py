"""Decides how each operator will run, and reports all that cannot at once."""

from onnx import defs

from gerund.compiler.schemas import has_function
from gerund.ops import OPERATORS
from gerund.ops.core.control import CONTROL_FLOW
from gerund.ops.core.reference import has_reference


def is_built_in(op_type: str, domain: str) -> bool:
    """Whether Gerund implements this operator of ONNX files itself."""
    if domain:
        return (domain, op_type) in OPERATORS
    known = ("", op_type) in OPERATORS or op_type in CONTROL_FLOW or op_type == "Constant"
    return known and defs.has(op_type)


def is_supported(
    op_type: str, domain: str, opset: int, schema: defs.OpSchema | None, *, reference: bool
) -> bool:
    if is_built_in(op_type, domain):
        return True
    if schema is None:
        return False
    return has_function(schema) or (reference and has_reference(op_type, domain, opset))
