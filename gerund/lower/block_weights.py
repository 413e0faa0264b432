"""Keeps weights narrow that DequantizeLinear would widen, block by block, for a MatMul."""

from types import MappingProxyType

import numpy as np

from gerund.graph import Array, Graph, Node, Value
from gerund.lower.fuse.few_bits import plain_form
from gerund.lower.target import Target
from gerund.ops.block_quantization import is_block_size, pack

_BITS = MappingProxyType({"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "int8": 8, "uint8": 8})


def keep_weights_narrow(graph: Graph, target: Target) -> None:
    """Turn each such pair into a MatMulNBits, if the target has a kernel for it."""
    for widen in graph.nodes():
        if (widen.domain, widen.op_type) != ("", "DequantizeLinear") or not _is_in_blocks(widen):
            continue
        (product, position), *others = widen.output.uses or [(widen, 0)]
        if (product.op_type, position) != ("MatMul", 1) or others or graph.is_output(widen.output):
            continue
        if any(node.control_inputs or node.control_outputs for node in (widen, product)):
            continue
        # Packing is the costly part, so the target is asked about a node without it.
        trial = _product(product, widen, widen.inputs[:2])
        trial.form = plain_form(trial)
        if target.supports(trial):
            graph.remove(product)
            graph.remove(widen)
            graph.add(_product(product, widen, _packed_operands(widen)))


def _is_in_blocks(widen: Node) -> bool:
    """Whether it widens a constant matrix in blocks along its depth, to finite numbers."""
    steps, scales, *zeros = (value.constant for value in widen.inputs if value)
    block = widen.attrs.get("block_size", 0)
    if steps is None or scales is None or not is_block_size(block):
        return False
    return bool(
        steps.ndim == 2
        and steps.size
        and steps.dtype.name in _BITS
        and widen.attrs.get("axis", 1) in (0, -2)
        and scales.dtype == widen.output.dtype
        and scales.shape == (-(-len(steps) // block), steps.shape[1])
        and all(points is not None and points.shape == scales.shape for points in zeros)
        and np.isfinite(scales).all()
    )


def _product(product: Node, widen: Node, operands: list[Value | None]) -> Node:
    steps = np.asarray(widen.input(0).constant)
    attrs = {"K": steps.shape[0], "N": steps.shape[1], "bits": _BITS[steps.dtype.name]}
    attrs["block_size"] = widen.attrs["block_size"]
    inputs = [product.input(0), *operands]
    return Node(
        "MatMulNBits", product.name, inputs, product.outputs, attrs, opset=1, domain="com.microsoft"
    )


def _packed_operands(widen: Node) -> list[Value | None]:
    """Signed numbers move up by half their range, and so do their zero points."""
    steps, scales, *zeros = (np.asarray(value.constant) for value in widen.inputs if value)
    bits, is_signed = _BITS[steps.dtype.name], steps.dtype.name.startswith("int")

    def packed(numbers: Array, multiple: int) -> Array:
        unsigned = numbers.view(np.uint8) ^ is_signed << bits - 1
        return pack(np.pad(unsigned, ((0, -len(numbers) % multiple), (0, 0))).T, bits)

    arrays = [packed(steps, widen.attrs["block_size"]), scales.T.copy()]
    points = zeros[0] if zeros else np.zeros(scales.shape, steps.dtype)
    if (points.astype(np.int16) != (not is_signed) << bits - 1).any():
        arrays.append(packed(points, 8 // bits))
    roles = ("packed", "scales", "zero_points")
    return [
        Value(f"{widen.output.name}/{role}", constant=array)
        for role, array in zip(roles, arrays, strict=False)
    ]
