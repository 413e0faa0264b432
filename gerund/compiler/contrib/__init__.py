"""Operators that ONNX Runtime's optimiser and quantisers write, spelled out in standard ones."""

import inspect
from collections.abc import Sequence
from types import MappingProxyType

import onnx

from gerund.compiler.contrib import attention, early, embedding, fused, quantized, recurrent, rotary
from gerund.compiler.contrib.attributes import KNOWN_ATTRIBUTES
from gerund.compiler.contrib.body import Body
from gerund.graph import Value

_DOMAIN = "com.microsoft"
_FAMILIES = (attention, early, embedding, fused, quantized, recurrent, rotary)

EXPANSIONS = MappingProxyType(
    {
        **{(_DOMAIN, name): f for family in _FAMILIES for name, f in family.EXPANSIONS},
        **{("", name): f for name, f in early.STANDARD_DOMAIN},
        # ONNX Runtime writes this one into the standard domain.
        ("", "SimplifiedLayerNormalization"): fused.simplified_layer_norm,
    }
)


def expansion(
    domain: str, call: onnx.NodeProto, inputs: Sequence[Value | None]
) -> onnx.FunctionProto | None:
    """The function that computes this call, if the operator is one of those."""
    expand = EXPANSIONS.get((domain, call.op_type))
    if expand is None:
        return None
    body = Body(call, inputs)
    unknown = sorted(body.attrs.keys() - KNOWN_ATTRIBUTES.get(call.op_type, ()))
    body.refuse_if(unknown, f"the attribute {', '.join(map(repr, unknown))}")
    try:
        inspect.signature(expand).bind(body, *body.arguments)
    except TypeError as error:
        raise ValueError(f"its {len(inputs)} inputs do not fit: {error}") from error
    return body.function(expand(body, *body.arguments))
