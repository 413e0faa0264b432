"""Every family of native kernels. The first that supports a node runs it."""

from gerund.drivers.cpu.kernel import Family
from gerund.drivers.cpu.kernels import (
    elementwise,
    fourier,
    normalization,
    positions,
    reduction,
    scan,
    softmax,
    top_k,
)
from gerund.drivers.cpu.kernels.attention import cached, fused, rotary
from gerund.drivers.cpu.kernels.classical import imputer, linear, svm, trees
from gerund.drivers.cpu.kernels.few_bits import product, table
from gerund.drivers.cpu.kernels.matmul import dynamic_quantize, floats, integers
from gerund.drivers.cpu.kernels.movement import copies, gather, indexing, pad, triangle
from gerund.drivers.cpu.kernels.quantized import layers
from gerund.drivers.cpu.kernels.recurrent import layer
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
    floats,
    integers,
    layers,
    product,
    table,
    fused,
    cached,
    rotary,
    normalization,
    softmax,
    dynamic_quantize,
    convolution,
    pooling,
    global_pooling,
    resize,
    local_response,
    group_normalization,
    channel_shuffle,
    elementwise,
    gather,
    indexing,
    copies,
    pad,
    reduction,
    scan,
    triangle,
    positions,
    top_k,
    layer,
    fourier,
    imputer,
    linear,
    svm,
    trees,
)

NATIVE_OP_TYPES = frozenset(op_type for family in FAMILIES for op_type in family.OP_TYPES)
