"""Between an array's logical axes and the order in which they lie in memory."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from gerund.graph import Array, Layout
from gerund.plan.tasks import Sizes

# A size, then each tensor's stride along it, in elements.
Axis: TypeAlias = tuple[int, ...]


def physical_shape(shape: Sizes, layout: Layout) -> Sizes:
    return shape if layout is None else tuple(shape[axis] for axis in layout)


def lies_row_major(shape: Sizes, layout: Layout) -> bool:
    order = [axis for axis in layout or () if shape[axis] != 1]
    return order == sorted(order)


def to_physical(array: Array, layout: Layout) -> Array:
    """The array's elements, dense and in that layout. Copies only if they lie otherwise."""
    dense = np.asarray(array if layout is None else array.transpose(layout), order="C")
    return dense if dense.flags.aligned else dense.copy()


def to_logical(dense: Array, shape: Sizes, layout: Layout) -> Array:
    """A view, with the logical shape, of elements that lie in that layout."""
    if layout is None:
        return dense if dense.shape == shape else dense.reshape(shape)
    inverse = [layout.index(axis) for axis in range(len(layout))]
    return dense.reshape(physical_shape(shape, layout)).transpose(inverse)


def strides_of(shape: Sizes, layout: Layout, rank: int = 0) -> list[int]:
    """By logical axis, broadcast to `rank`: an axis of size 1 has stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(layout or range(len(shape))):
        if shape[axis] != 1:
            strides[axis] = step
            step *= shape[axis]
    return [0] * (rank - len(shape)) + strides


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> list[Axis]:
    """As few axes as cover `shape`, from the first tensor's innermost outwards."""
    axes = [axis for axis in zip(shape, *strides, strict=True) if axis[0] != 1]
    axes.sort(key=lambda axis: axis[1])
    merged = axes[:1]
    for axis in axes[1:]:
        size, *inner = merged[-1]
        if [size * stride for stride in inner] == list(axis[1:]):
            merged[-1] = (size * axis[0], *inner)
        else:
            merged.append(axis)
    return merged or [(1,) * (len(strides) + 1)]
