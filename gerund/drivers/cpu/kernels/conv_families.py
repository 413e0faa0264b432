"""The kernel families for convolution, pooling and resizing."""

from gerund.drivers.cpu.kernel import Family
from gerund.drivers.cpu.kernels.spatial import convolution, pooling

FAMILIES: tuple[Family, ...] = (convolution, pooling)
