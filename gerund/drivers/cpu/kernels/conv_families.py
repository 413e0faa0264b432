"""The kernel families for convolution, pooling and resizing."""

from gerund.drivers.cpu.kernel import Family
from gerund.drivers.cpu.kernels.spatial import (
    channel_shuffle,
    convolution,
    global_pooling,
    group_normalization,
    local_response,
    pooling,
    resize,
)

FAMILIES: tuple[Family, ...] = (
    convolution,
    pooling,
    global_pooling,
    resize,
    local_response,
    group_normalization,
    channel_shuffle,
)
