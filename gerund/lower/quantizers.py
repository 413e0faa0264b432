"""Finds the quantisers of activations, and puts them where layers can take them in."""

from collections.abc import Container

import numpy as np

from gerund.graph import Array, Graph, Node, Value
from gerund.graph.dtypes import FLOAT32
from gerund.graph.effects import variable_names
from gerund.lower.integer_forms import Grid
from gerund.lower.matching import scalar_of
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops.quantization import BYTES

# Scales, their inverses and biases stay below this, so that no layer can overflow float32 and the
# guard has nothing to look for. Others are left to the float kernels.
LARGEST_SCALE = 1e9
# They only move the elements of their first input, or for Concat of all.
_MOVES = frozenset({"Concat", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})


def grid_of(node: Node) -> Grid | None:
    """That of a quantiser between float32 and bytes, with one constant scale and zero point."""
    real, whole = (node.input(0), node.output)[:: 1 if node.op_type == "QuantizeLinear" else -1]
    scale, zero = scalar_of(node.input(1)), constant_or_zero(node, 2)
    if node.domain or node.attrs.get("block_size") or node.attrs.get("precision"):
        return None
    if whole.dtype is None or whole.dtype not in BYTES or node.input(0).constant is not None:
        return None
    if not (real.dtype == node.input(1).dtype == FLOAT32 and zero is not None and zero.size == 1):
        return None
    if scale is None or not 1 / LARGEST_SCALE < scale < LARGEST_SCALE:
        return None
    limits = np.iinfo(whole.dtype)
    return Grid(whole.dtype, scale, int(zero.item()), limits.min, limits.max)


def constant_or_zero(node: Node, index: int) -> Array | None:
    value = node.optional_input(index)
    return value.constant if value else np.zeros((), np.int8)


def arrange_quantizers(graph: Graph) -> bool:
    """Rewrites that change no result and spare float tensors. False if nothing is dequantised."""
    nodes = graph.nodes()
    variables = variable_names(nodes)
    dequantizers = [
        node
        for node in nodes
        if node.op_type == "DequantizeLinear" and grid_of(node)
        if _is_free(node) and node.input(0) not in variables
    ]
    for node in dequantizers:
        _copy_for_each_reader(graph, node)
    for node in nodes if dequantizers else ():
        if node.op_type in _MOVES and _is_free(node):
            _move_bytes(graph, node, variables)
    return bool(dequantizers)


def _is_free(node: Node) -> bool:
    return not (node.domain or node.control_inputs or node.control_outputs)


def _copy_for_each_reader(graph: Graph, dequantizer: Node) -> None:
    reals = dequantizer.output
    for reader in reals.consumers:
        if len(reals.consumers) == 1 and not graph.is_output(reals):
            break
        own = dequantizer.input(0)
        if reader.op_type not in READS_ONLY_SHAPE:
            own = _apply_again(graph, dequantizer, own)
        for index in [i for i, value in enumerate(reader.inputs) if value is reals]:
            reader.set_input(index, own)


def _apply_again(graph: Graph, quantizer: Node, x: Value) -> Value:
    like = quantizer.output
    result = Value(graph.fresh_name(like.name), like.dtype, x.shape)
    result.masked, result.cleaned = like.masked, like.cleaned
    name, inputs = graph.fresh_name(quantizer.name), [x, *quantizer.inputs[1:]]
    graph.add(
        Node(quantizer.op_type, name, inputs, [result], quantizer.attrs, opset=quantizer.opset)
    )
    return result


def _move_bytes(graph: Graph, move: Node, variables: Container[Value]) -> None:
    """Makes a move between quantisers move bytes. Those on another grid are rounded first."""
    if len(move.output.consumers) != 1 or graph.is_output(move.output):
        return
    (quantizer,) = move.output.consumers
    grid = quantizer.op_type == "QuantizeLinear" and _is_free(quantizer) and grid_of(quantizer)
    count = len(move.inputs) if move.op_type == "Concat" else 1
    sources = [node for value in move.inputs[:count] if value and (node := value.producer)]
    if not grid or len(sources) < count:
        return
    for node in sources:
        is_plain = node.op_type == "DequantizeLinear" and _is_free(node) and grid_of(node)
        if not is_plain or node.input(0) in variables:
            return
    steps = [
        node.input(0) if grid_of(node) == grid else _apply_again(graph, quantizer, node.output)
        for node in sources
    ]
    graph.remove(quantizer)
    graph.remove(move)
    inputs = [*steps, *move.inputs[count:]]
    graph.add(
        Node(move.op_type, move.name, inputs, quantizer.outputs, move.attrs, opset=move.opset)
    )
    for node in dict.fromkeys(sources):
        if not (node.output.uses or graph.is_output(node.output)):
            graph.remove(node)
