"""Finds the operator that a node applies."""

from types import MappingProxyType

from gerund.errors import Code, GerundError
from gerund.graph import Node
from gerund.ops import (
    activations,
    arithmetic,
    attention,
    block_quantization,
    casts,
    classical,
    collectives,
    containers,
    convolution,
    detection,
    einsum,
    generators,
    grouped_attention,
    hashing,
    indexing,
    layout,
    movement,
    ngrams,
    normalization,
    padding,
    pooling,
    products,
    quantization,
    rearrangement,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    spectra,
    text,
    variables,
    views,
    warping,
)
from gerund.ops.core.operator import Operator

_FAMILIES = (
    activations,
    arithmetic,
    attention,
    block_quantization,
    casts,
    classical,
    collectives,
    containers,
    convolution,
    detection,
    einsum,
    generators,
    grouped_attention,
    hashing,
    indexing,
    layout,
    movement,
    ngrams,
    normalization,
    padding,
    pooling,
    products,
    quantization,
    rearrangement,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    spectra,
    text,
    variables,
    views,
    warping,
)

OPERATORS = MappingProxyType(
    {(op.domain, op.name): op for family in _FAMILIES for op in family.OPERATORS}
)


def effective_type(node: Node) -> str:
    """The node's type; a FrameworkOp counts as the type that it stands for."""
    if node.op_type != "FrameworkOp":
        return node.op_type
    if "original_type" not in node.attrs:
        raise GerundError(Code.INVALID_MODEL, f"{node} lacks its original_type attribute")
    return str(node.attrs["original_type"])


def find_operator(node: Node) -> Operator | None:
    """None for fused nodes, control flow and what only `onnx.reference` can run."""
    return OPERATORS.get((node.domain, effective_type(node)))
