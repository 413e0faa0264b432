"""Operators that ONNX Runtime's optimiser and quantisers write, spelled out in standard ones."""

from collections.abc import Sequence
from types import MappingProxyType

import onnx

from gerund.compiler.contrib import fused, quantized
from gerund.compiler.contrib.body import Body
from gerund.graph import Value

_DOMAIN = "com.microsoft"

EXPANSIONS = MappingProxyType(
    {
        **{(_DOMAIN, name): f for name, f in (*fused.EXPANSIONS, *quantized.EXPANSIONS)},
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
    return body.function(expand(body, *body.arguments))
