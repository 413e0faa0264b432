"""Fuses a convolution with the padding before it and the normalisation and epilogue after it."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

import numpy as np

from gerund.graph import Array, Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT64
from gerund.lower.expression import Elementwise, Expression
from gerund.lower.fuse.channel_shuffle import fuse_channel_shuffles
from gerund.lower.fuse.elementwise import epilogues
from gerund.lower.fusion import Fuser
from gerund.lower.terms import build_expression
from gerund.ops.core.windows import Window, conv_window, transposed_window


class Normalization(NamedTuple):
    """A BatchNormalization in inference mode: `(x - mean) * factor + shift`, per channel."""

    mean: Array
    factor: Array
    shift: Array


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """The form of a Conv or ConvTranspose of input 0 with constant weights."""

    # The original node, for its type and attributes.
    node: Node
    weights: Array = field(repr=False)
    bias: Array | None = field(repr=False)
    # Zeros before and after each spatial axis of the input, on top of the node's own padding.
    padding: tuple[tuple[int, int], ...]
    normalization: Normalization | None = field(repr=False)
    epilogue: Expression

    def window(self, image: tuple[int, ...]) -> Window:
        """With the zeros of a fused Pad counted as padding."""
        if self.node.op_type == "ConvTranspose":
            return transposed_window(self.node, image, self.weights.shape)
        sizes = (size + sum(pair) for size, pair in zip(image[2:], self.padding, strict=True))
        window = conv_window(self.node, (*image[:2], *sizes), self.weights.shape)
        before, after = zip(*self.padding, strict=True)
        return window._replace(
            begin=tuple(map(add, window.begin, before)), end=tuple(map(add, window.end, after))
        )


def fuse_convolutions(fuser: Fuser) -> None:
    """Give convolutions the `Convolution` form, and other BatchNormalizations `Elementwise`.

    Shuffles of channels, which come between grouped convolutions, are fused too.
    """
    for node in fuser.candidates("Conv", "ConvTranspose"):
        _fuse_convolution(fuser, node)
    for node in fuser.candidates("BatchNormalization"):
        _fuse_normalization(fuser, node)
    fuse_channel_shuffles(fuser)


def _fuse_convolution(fuser: Fuser, node: Node) -> None:
    image, weights, bias = node.input(0), node.input(1).constant, node.optional_input(2)
    if weights is None or (bias and bias.constant is None) or image.rank != weights.ndim:
        return
    members, result = [node], node.output
    padding = ((0, 0),) * (weights.ndim - 2)
    normalization = None
    merging = fuser.can_merge(node)
    if merging:
        pad = fuser.producer(image, "Pad")
        if pad and fuser.sole_consumer(image, "Conv") and (zeros := _spatial_zeros(pad)):
            members, image, padding = [pad, node], pad.input(0), zeros
        follower = fuser.sole_consumer(result, "BatchNormalization")
        found = follower and _normalization(follower)
        # Folding an infinite factor into the weights would turn infinities into NaN.
        if follower and found and np.isfinite(found).all():
            members, result, normalization = [*members, follower], follower.output, found
    for chain in epilogues(fuser, result) if merging else [[]]:
        inputs = [image]
        epilogue = build_expression(chain, inputs, result)
        # What the planner computes stays row-major, and may be as large as the output.
        if any(value.constant is None and fuser.is_planned(value) for value in inputs[1:]):
            continue
        bias_array = bias.constant if bias else None
        form = Convolution(node, weights, bias_array, padding, normalization, epilogue)
        output = chain[-1].output if chain else result
        if fuser.fuse([*members, *chain], node, inputs, [output], form):
            return


def _fuse_normalization(fuser: Fuser, node: Node) -> None:
    normalization, x = _normalization(node), node.input(0)
    if normalization is None or x.rank is None:
        return
    shape = (-1,) + (1,) * (x.rank - 2)
    steps: list[Node] = []
    for op, vector in zip(("Sub", "Mul", "Add"), normalization, strict=True):
        array = vector.astype(FLOAT32).reshape(shape)
        operand = fuser.graph.new_constant(f"{node.name}/{op}", array)
        output = node.output if op == "Add" else Value(op, FLOAT32, x.shape)
        steps.append(Node(op, op, [steps[-1].output if steps else x, operand], [output]))
    for chain in epilogues(fuser, node.output) if fuser.can_merge(node) else [[]]:
        inputs: list[Value] = []
        form = Elementwise(build_expression([*steps, *chain], inputs))
        if fuser.fuse([node, *chain], node, inputs, [(node, *chain)[-1].output], form):
            return


def _normalization(node: Node) -> Normalization | None:
    """None unless the statistics are constants with one number for each channel."""
    x = node.input(0)
    if node.attrs.get("training_mode") or any(node.outputs[1:]) or x.dtype == FLOAT64:
        return None
    if x.shape is None or len(x.shape) < 2:
        return None
    vectors = [node.input(index).constant for index in range(1, 5)]
    per_channel = [v.astype(FLOAT64) for v in vectors if v is not None and v.shape == x.shape[1:2]]
    if len(per_channel) != len(vectors):
        return None
    scale, shift, mean, variance = per_channel
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return Normalization(mean, factor, shift)


def _spatial_zeros(pad: Node) -> tuple[tuple[int, int], ...] | None:
    """What a Pad adds to each spatial axis, if it adds zeros there and does nothing else."""
    if pad.attrs.get("mode", "constant") != "constant" or pad.optional_input(3):
        return None
    if pad.opset < 11:
        amounts, fill = pad.attrs.get("pads"), pad.attrs.get("value", 0)
    else:
        given = pad.optional_input(2)
        amounts, fill = pad.input(1).constant, given.constant if given else 0
    rank = pad.input(0).rank
    if amounts is None or fill is None or np.any(fill) or rank is None:
        return None
    if np.shape(amounts) != (2 * rank,) or min(amounts) < 0:
        return None
    pairs = tuple((int(amounts[axis]), int(amounts[rank + axis])) for axis in range(rank))
    return pairs[2:] if pairs[:2] == ((0, 0), (0, 0)) else None
