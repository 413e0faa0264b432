"""The kernel families for convolution, pooling and resizing."""

from gerund.drivers.cpu.kernel import Family

FAMILIES: tuple[Family, ...] = ()
