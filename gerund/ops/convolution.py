"""Convolutions, as matrix products over the windows."""

import math
from collections.abc import Iterator

import numpy as np

from gerund.graph import Array, Node, Shape
from gerund.ops.core.cuts import by_batch
from gerund.ops.core.operator import Cut, Operand, Operator
from gerund.ops.core.rules import FLOATS, agreed, exact_quotient, expect_rank, expect_shape
from gerund.ops.core.windows import (
    Window,
    conv_window,
    groups,
    padded,
    reach,
    sliding_sizes,
    spread_sizes,
    taps,
    transposed_window,
)
from gerund.ops.normalization import per_channel


def _check_ranks(x: Operand, weights: Operand) -> None:
    expect_rank(x.shape, 3, "the input", or_more=True)
    expect_rank(weights.shape, len(x.shape), "the weight")


def conv_shape(node: Node, x: Operand, weights: Operand, bias: Operand | None = None) -> Shape:
    _check_ranks(x, weights)
    filters, depth = weights.shape[:2]
    agreed(x.shape[1], depth * groups(node), "the channels of the input and of the weight")
    exact_quotient(filters, groups(node), "the filter count")
    expect_shape(bias, (filters,), "the bias")
    return (x.shape[0], filters, *sliding_sizes(node, x.shape[2:], weights.shape[2:]))


def convolve(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window, count = conv_window(node, x.shape, weights.shape), groups(node)
    filters, depth = len(weights), math.prod(weights.shape[1:])
    matrix = weights.reshape(count, filters // count, depth)
    result = np.empty((len(x), filters, *window.output), x.dtype)
    source = padded(x, window, 0)
    # One sample at a time bounds the memory that the unrolled windows take.
    for sample in range(len(x)):
        image = source[sample : sample + 1]
        columns = np.stack([image[tap] for tap in taps(window, window.output)], 2)
        columns = columns.reshape(count, depth, math.prod(window.output))
        result[sample] = (matrix @ columns).reshape(result.shape[1:])
    if bias is not None:
        result += per_channel(bias, x.ndim)
    return result


def _transposed_shape(
    node: Node, x: Operand, weights: Operand, bias: Operand | None = None
) -> Shape:
    _check_ranks(x, weights)
    channels = agreed(x.shape[1], weights.shape[0], "the channels of the input and of the weight")
    exact_quotient(channels, groups(node), "the channel count")
    filters = weights.shape[1] * groups(node)
    expect_shape(bias, (filters,), "the bias")
    return (x.shape[0], filters, *spread_sizes(node, x.shape[2:], weights.shape[2:]))


def overlap_add(columns: Array, window: Window) -> Array:
    """Sum [batch, channel, tap, *window position] into an image of the size `window.output`."""
    counts = columns.shape[3:]
    kept = [slice(b, b + size) for b, size in zip(window.begin, window.output, strict=True)]
    sizes = [max(span, part.stop) for span, part in zip(reach(window, counts), kept, strict=True)]
    canvas = np.zeros((*columns.shape[:2], *sizes), columns.dtype)
    for index, tap in enumerate(taps(window, counts)):
        canvas[tap] += columns[:, :, index]
    return canvas[:, :, *kept]


def _convolve_transposed(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window, count = transposed_window(node, x.shape, weights.shape), groups(node)
    depth = len(weights) // count
    matrix = weights.reshape(count, depth, math.prod(weights.shape[1:])).swapaxes(1, 2)
    columns = matrix @ x.reshape(len(x), count, depth, math.prod(x.shape[2:]))
    shape = (len(x), count * weights.shape[1], math.prod(window.kernel), *x.shape[2:])
    result = overlap_add(columns.reshape(shape), window)
    return result if bias is None else result + per_channel(bias, x.ndim)


def _conv_cuts(
    node: Node, x: Operand, weights: Operand, bias: Operand | None = None
) -> Iterator[Cut]:
    yield Cut((0,), 0)
    yield Cut((2,), 2, halo=True)
    if groups(node) == 1:
        yield Cut((None, 0, 0), 1)


OPERATORS = (
    Operator("Conv", conv_shape, convolve, FLOATS, cut=_conv_cuts),
    Operator("ConvTranspose", _transposed_shape, _convolve_transposed, FLOATS, cut=by_batch),
)
