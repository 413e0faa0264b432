"""Every family of native kernels. The first that supports a node runs it."""

from gerund.drivers.cpu.kernel import Family
from gerund.drivers.cpu.kernels import (
    conv_families,
    elementwise,
    gather,
    indexing,
    matmul_families,
    movement,
    pad,
    reduction,
    scan,
    triangle,
)

FAMILIES: tuple[Family, ...] = (
    *matmul_families.FAMILIES,
    *conv_families.FAMILIES,
    elementwise,
    gather,
    indexing,
    movement,
    pad,
    reduction,
    scan,
    triangle,
)

NATIVE_OP_TYPES = frozenset(op_type for family in FAMILIES for op_type in family.OP_TYPES)
