"""Which input rows each rank needs when a convolution or pool is cut by height."""

from typing import NamedTuple

from gerund.graph import Node, NotStatic
from gerund.lower.cut.ways import share
from gerund.ops.core.windows import conv_window, pool_window


class Rows(NamedTuple):
    needed: range
    # The node's `pads` on this rank: only the ranks at the image's edges pad its height.
    pads: list[int]


def halo_rows(node: Node, count: int) -> list[Rows] | None:
    """One entry for each rank. None if the image's size is not fixed, or is too small."""
    image = node.input(0).shape or ()
    try:
        if node.op_type == "Conv":
            window = conv_window(node, image, node.input(1).shape or ())
        else:
            window = pool_window(node, image)
        height = int(image[2])
    except NotStatic:
        return None
    extent = (window.kernel[0] - 1) * window.dilations[0] + 1
    found = []
    for rank in range(count):
        made = share(window.output[0], rank, count)
        first = made.start * window.strides[0] - window.begin[0]
        end = (made.stop - 1) * window.strides[0] - window.begin[0] + extent
        needed = range(max(first, 0), min(end, height))
        if not made or not needed:
            return None
        pads = [needed.start - first, *window.begin[1:], end - needed.stop, *window.end[1:]]
        found.append(Rows(needed, pads))
    return found
