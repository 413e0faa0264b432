"""The passes, in the order in which each round runs them."""

from gerund.compiler.passes.attention import ATTENTION
from gerund.compiler.passes.casts import CASTS
from gerund.compiler.passes.classical_operators import CLASSICAL_OPERATORS
from gerund.compiler.passes.common_subexpressions import COMMON_SUBEXPRESSIONS
from gerund.compiler.passes.constant_folding import CONSTANT_FOLDING
from gerund.compiler.passes.containers import CONTAINERS
from gerund.compiler.passes.control_flow import CONTROL_FLOW
from gerund.compiler.passes.dead_code import DEAD_CODE
from gerund.compiler.passes.dimension_adjust import DIMENSION_ADJUST
from gerund.compiler.passes.flattened_softmax import FLATTENED_SOFTMAX
from gerund.compiler.passes.quantized_operators import QUANTIZED_OPERATORS
from gerund.compiler.passes.row_gathers import ROW_GATHERS
from gerund.compiler.passes.shapes import SHAPES
from gerund.compiler.passes.snapshot import SNAPSHOT
from gerund.compiler.passes.transposes import TRANSPOSES

PIPELINE = (
    SNAPSHOT,
    CONSTANT_FOLDING,
    CONTROL_FLOW,
    CONTAINERS,
    CASTS,
    TRANSPOSES,
    DEAD_CODE,
    COMMON_SUBEXPRESSIONS,
    SHAPES,
    DIMENSION_ADJUST,
    FLATTENED_SOFTMAX,
    ROW_GATHERS,
    QUANTIZED_OPERATORS,
    CLASSICAL_OPERATORS,
    ATTENTION,
)
