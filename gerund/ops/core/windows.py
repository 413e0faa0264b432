"""Where the windows of convolutions and pools lie."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from gerund.graph import Array, Dim, Node, Shape, Symbol
from gerund.ops.core.rules import below, choice, differ, expect_rank, required, sizes_of, static


class Window(NamedTuple):
    """Per spatial axis. Tap `k` of window `i` is at `i * stride + k * dilation - begin`.

    Positions are in the input, or for a transposed convolution in the output. A pool's last
    window may overhang the `end` padding, and a transposed convolution's padding may be negative.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    begin: tuple[int, ...]
    end: tuple[int, ...]
    output: tuple[int, ...]


class _Axis(NamedTuple):
    kernel: Dim
    stride: int
    dilation: int
    begin: Dim
    end: Dim
    output: Dim = 0

    @property
    def extent(self) -> Dim:
        return (self.kernel - 1) * self.dilation + 1


def groups(node: Node) -> int:
    count: int = node.attrs.get("group", 1)
    if count < 1:
        raise ValueError(f"group is {count}, not positive")
    return count


def _per_axis(node: Node, name: str, count: int, least: int) -> Sequence[int]:
    """A list attribute, whose smallest allowed entry is also its default."""
    values: Sequence[int] = node.attrs.get(name) or (least,) * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} is {list(values)}, not {count} numbers of at least {least}")
    return values


def _auto_pad(node: Node) -> str:
    if not node.attrs.get("auto_pad"):
        return "NOTSET"
    return choice(node, "auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _declared_axes(node: Node, sizes: Shape, kernel: Sequence[Dim]) -> list[_Axis]:
    count = len(sizes)
    declared = node.attrs.get("kernel_shape") or kernel
    if len(declared) != len(kernel) or any(map(differ, declared, kernel)):
        raise ValueError(f"kernel_shape {list(declared)} is not the weights' {list(kernel)}")
    if len(kernel) != count or not count or any(below(size, 1) for size in kernel):
        raise ValueError(f"the kernel {list(kernel)} does not fit {count} spatial axes")
    strides, dilations = (_per_axis(node, name, count, 1) for name in ("strides", "dilations"))
    pads = _per_axis(node, "pads", 2 * count, 0) if _auto_pad(node) == "NOTSET" else [0] * 2 * count
    return list(map(_Axis, declared, strides, dilations, pads[:count], pads[count:]))


def _with_padding(axis: _Axis, total: Dim, auto_pad: str, output: Dim) -> _Axis:
    half = total // 2
    begin = half if auto_pad == "SAME_UPPER" else total - half
    return axis._replace(begin=begin, end=total - begin, output=output)


def _slid(node: Node, size: Dim, axis: _Axis) -> _Axis:
    auto_pad, stride = _auto_pad(node), axis.stride
    if auto_pad.startswith("SAME"):
        output = (size + stride - 1) // stride
        total = (output - 1) * stride + axis.extent - size
        return _with_padding(axis, 0 if below(total, 0) else total, auto_pad, output)
    room = size + axis.begin + axis.end - axis.extent
    output = (room + stride) // stride
    if node.attrs.get("ceil_mode", 0):
        if isinstance(room, Symbol):
            return axis._replace(output=Symbol.unknown())
        output = -(-room // stride) + 1
        # A window that would start in the end padding is dropped.
        output -= (output - 1) * stride >= size + axis.begin
    if below(output, 0):
        raise ValueError(f"a window of {axis.extent} does not fit an axis of size {size}")
    return axis._replace(output=output)


def _sliding_axes(node: Node, sizes: Shape, kernel: Sequence[Dim]) -> list[_Axis]:
    axes = _declared_axes(node, sizes, kernel)
    return [_slid(node, size, axis) for size, axis in zip(sizes, axes, strict=True)]


def _spreading_axes(node: Node, sizes: Shape, kernel: Sequence[Dim]) -> list[_Axis]:
    axes, auto_pad = _declared_axes(node, sizes, kernel), _auto_pad(node)
    extra = _per_axis(node, "output_padding", len(sizes), 0)
    # Some exporters put the batch and channel sizes into output_shape too.
    wanted = node.attrs.get("output_shape", ())[-len(sizes) :]
    if wanted and len(wanted) != len(sizes):
        raise ValueError(f"output_shape {list(wanted)} does not fit {len(sizes)} spatial axes")
    for i, (size, axis) in enumerate(zip(sizes, axes, strict=True)):
        full = (size - 1) * axis.stride + extra[i] + axis.extent
        if wanted or auto_pad.startswith("SAME"):
            output = wanted[i] if wanted else size * axis.stride
            axes[i] = _with_padding(axis, full - output, auto_pad, output)
            if below(full - output, 0):
                axes[i] = axis._replace(begin=0, end=full - output, output=output)
        else:
            axes[i] = axis._replace(output=full - axis.begin - axis.end)
    return axes


def sliding_sizes(node: Node, sizes: Shape, kernel: Sequence[Dim]) -> Shape:
    """How many windows lie along each spatial axis."""
    return tuple(axis.output for axis in _sliding_axes(node, sizes, kernel))


def spread_sizes(node: Node, sizes: Shape, kernel: Sequence[Dim]) -> Shape:
    """The spatial sizes of a transposed convolution's output."""
    return sizes_of(axis.output for axis in _spreading_axes(node, sizes, kernel))


def _window(axes: list[_Axis]) -> Window:
    return Window(*map(static, zip(*axes, strict=True)))


def conv_window(node: Node, x: Shape, weights: Shape) -> Window:
    return _window(_sliding_axes(node, x[2:], weights[2:]))


def transposed_window(node: Node, x: Shape, weights: Shape) -> Window:
    return _window(_spreading_axes(node, x[2:], weights[2:]))


def pool_window(node: Node, x: Shape) -> Window:
    expect_rank(x, 3, "the input", or_more=True)
    return _window(_sliding_axes(node, x[2:], required(node, "kernel_shape")))


def reach(window: Window, counts: Sequence[int]) -> list[int]:
    """How far so many windows extend along each axis, from the start of the padding."""
    return [
        max(count - 1, 0) * stride + (size - 1) * dilation + 1
        for count, size, stride, dilation in zip(counts, *window[:3], strict=True)
    ]


def padded(x: Array, window: Window, fill: object) -> Array:
    """The input with enough padding for every window."""
    spans = zip(x.shape[2:], window.begin, reach(window, window.output), strict=True)
    pads = [(begin, max(span - begin - size, 0)) for size, begin, span in spans]
    if not any(map(any, pads)):
        return x
    return np.pad(x, [(0, 0), (0, 0), *pads], constant_values=np.array(fill, x.dtype))


def taps(window: Window, counts: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """For each kernel position in row-major order, the part of a padded tensor that it meets."""
    along_axes = (
        [slice(k * dilation, k * dilation + count * stride, stride) for k in range(size)]
        for count, size, stride, dilation in zip(counts, *window[:3], strict=True)
    )
    return product([slice(None)], [slice(None)], *along_axes)
