"""The kernel families for matrix products, attention and normalisation."""

from gerund.drivers.cpu.kernel import Family
from gerund.drivers.cpu.kernels import (
    attention,
    dynamic_quantize,
    integer_matmul,
    matmul,
    normalization,
    softmax,
)

FAMILIES: tuple[Family, ...] = (
    matmul, integer_matmul, attention, normalization, softmax, dynamic_quantize,
)  # fmt: skip
