"""The kernel families for matrix products, attention and normalisation."""

from gerund.drivers.cpu.kernel import Family

FAMILIES: tuple[Family, ...] = ()
