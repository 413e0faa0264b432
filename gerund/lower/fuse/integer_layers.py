"""Fuses a layer with the quantisers around it, so that it goes from bytes to bytes."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gerund.graph import Graph, Node, Value
from gerund.graph.dtypes import FLOAT32
from gerund.lower.constants import derive_constants
from gerund.lower.fusion import Fuser
from gerund.lower.integer_forms import Grid, IntegerLayer, IntegerPool, Residual
from gerund.lower.matching import scalar_of
from gerund.lower.quantizers import LARGEST_SCALE, arrange_quantizers, constant_or_zero, grid_of
from gerund.lower.target import Target
from gerund.ops.activations import clip_attributes
from gerund.ops.quantization import dequantizes_weights


class _Rounding(NamedTuple):
    """A quantiser, after the Relu or Clip that narrows its grid if there is one."""

    nodes: list[Node]
    grid: Grid


def fuse_integer_layers(graph: Graph, target: Target) -> None:
    """Comes before other fusions, while the weights are still bytes."""
    weights = {node for node in graph.nodes() if dequantizes_weights(node)}
    if arrange_quantizers(graph):
        fuser = Fuser(graph, target, merging=True, unplanned=weights)
        for node in fuser.candidates("Conv", "Gemm", "MatMul"):
            for members, inputs, form in _layers(fuser, node):
                if fuser.fuse(members, node, inputs, [members[-1].output], form):
                    break
        for node in fuser.candidates("MaxPool", "AveragePool", "GlobalAveragePool"):
            _fuse_pool(fuser, node)
    if weights:
        derive_constants(graph)


def _layers(fuser: Fuser, node: Node) -> Iterator[tuple[list[Node], list[Value], IntegerLayer]]:
    """The ways to fuse the node, from the largest."""
    before = _dequantizer(fuser, node.input(0), node)
    restoring = node.input(1).producer
    if before is None or restoring is None or not dequantizes_weights(restoring):
        return
    dequantizer, source = before
    layer = _float_layer(node, source, restoring)
    if layer is None:
        return
    is_own = fuser.sole_consumer(restoring.output, node.op_type) is node
    members, inputs = [dequantizer, *[restoring] * is_own, node], [dequantizer.input(0)]
    if rounding := _rounding(fuser, node.output):
        rounded, form = [*members, *rounding.nodes], replace(layer, result=rounding.grid)
        if found := _residual(fuser, rounded[-1].output, rounding.grid):
            nodes, operand, residual = found
            yield [*rounded, *nodes], [*inputs, operand], replace(form, residual=residual)
        yield rounded, inputs, form
    yield members, inputs, layer


def _float_layer(node: Node, source: Grid, restoring: Node) -> IntegerLayer | None:
    weights, scales = restoring.input(0).constant, restoring.input(1).constant
    zeros, bias = constant_or_zero(restoring, 2), constant_or_zero(node, 2)
    if weights is None or scales is None or zeros is None or bias is None:
        return None
    is_product = node.op_type != "Conv"
    axis = int(is_product and not node.attrs.get("transB"))
    filters = weights.shape[axis]
    is_per_filter = restoring.attrs.get("axis", 1) % weights.ndim == axis
    fits = (
        weights.size > 0
        and (weights.ndim == 2 if is_product else weights.ndim == node.input(0).rank)
        and not node.attrs.get("transA")
        and node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1
        and not restoring.attrs.get("block_size")
        and scales.dtype == restoring.output.dtype == FLOAT32
        and all(x.size == 1 or (is_per_filter and x.shape == (filters,)) for x in (scales, zeros))
        and (bias.size == 1 or bias.shape in ((filters,), (1, filters)))
        and all((np.abs(x) < LARGEST_SCALE).all() for x in (scales, bias))
    )
    return IntegerLayer(node, source, weights, axis, scales, zeros, bias, None) if fits else None


def _residual(fuser: Fuser, value: Value, grid: Grid) -> tuple[list[Node], Value, Residual] | None:
    """The nodes that add another quantised tensor to this one, and that tensor."""
    own = fuser.sole_consumer(value, "DequantizeLinear")
    read = own and grid_of(own)
    if not (own and read and (read.scale, read.zero) == (grid.scale, grid.zero)):
        return None
    add = fuser.sole_consumer(own.output, "Add")
    others = [v for v in add.inputs if v and v is not own.output] if add else []
    if not (add and others and value.shape and others[0].shape == value.shape):
        return None
    before, rounding = _dequantizer(fuser, others[0], add), _rounding(fuser, add.output)
    if before is None or rounding is None:
        return None
    other, operand = before
    return [own, other, add, *rounding.nodes], other.input(0), Residual(operand, rounding.grid)


def _fuse_pool(fuser: Fuser, node: Node) -> None:
    before, rounding = _dequantizer(fuser, node.input(0), node), _rounding(fuser, node.output)
    if before and rounding and not any(node.outputs[1:]):
        dequantizer, source = before
        members, form = (
            [dequantizer, node, *rounding.nodes],
            IntegerPool(node, source, rounding.grid),
        )
        fuser.fuse(members, node, [dequantizer.input(0)], [members[-1].output], form)


def _dequantizer(fuser: Fuser, value: Value, reader: Node) -> tuple[Node, Grid] | None:
    node = fuser.producer(value, "DequantizeLinear")
    if node is None or fuser.sole_consumer(value, reader.op_type) is not reader:
        return None
    grid = grid_of(node)
    return (node, grid) if grid and not fuser.is_planned(node.input(0)) else None


def _rounding(fuser: Fuser, value: Value) -> _Rounding | None:
    clip = fuser.sole_consumer(value, "Relu", "Clip")
    bounds = _bounds(clip) if clip else (-math.inf, math.inf)
    quantizer = fuser.sole_consumer(clip.output if clip else value, "QuantizeLinear")
    grid = quantizer and grid_of(quantizer)
    if not (quantizer and grid and bounds):
        return None
    # Rounding keeps order, so it may as well come before the clipping.
    with np.errstate(over="ignore"):
        steps = np.rint(np.array(bounds, FLOAT32) / np.float32(grid.scale)) + grid.zero
    low, high = map(int, steps.clip(grid.low, grid.high))
    return _Rounding([clip, quantizer] if clip else [quantizer], grid._replace(low=low, high=high))


def _bounds(clip: Node) -> tuple[float, float] | None:
    if clip.op_type == "Relu":
        return 0, math.inf
    low, high = clip_attributes(clip) if clip.opset < 11 else (-math.inf, math.inf)
    low = scalar_of(clip.input(1)) if clip.optional_input(1) else low
    high = scalar_of(clip.input(2)) if clip.optional_input(2) else high
    return (low, high) if low is not None and high is not None and low <= high else None
