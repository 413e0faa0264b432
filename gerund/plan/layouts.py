"""Between an array's logical axes and the order in which they lie in memory."""

import numpy as np

from gerund.graph import Array, Layout
from gerund.plan.tasks import Sizes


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
        return dense.reshape(shape)
    inverse = [layout.index(axis) for axis in range(len(layout))]
    return dense.reshape(physical_shape(shape, layout)).transpose(inverse)
