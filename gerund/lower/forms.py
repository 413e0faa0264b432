"""What the fused nodes of transformers amount to, as data for drivers."""

from dataclasses import dataclass

from gerund.graph import DType
from gerund.lower.expression import Expression
from gerund.ops.block_quantization import PackedMatrix


@dataclass(frozen=True, slots=True)
class Product:
    """`epilogue(A @ B)` as MatMul broadcasts it, where A and B are inputs 0 and 1.

    The output may regroup the product's leading axes. A node with several outputs is that many
    products of the same A, with inputs of equal shapes: its inputs are theirs, one after another.
    """

    epilogue: Expression
    transpose_a: bool = False
    transpose_b: bool = False
    # Not even the last bit of a row's result may depend on the other rows. Otherwise it may
    # depend on those of the same matrix in the output's last two axes, which is one sequence.
    independent_rows: bool = False


@dataclass(frozen=True, slots=True)
class IntegerProduct:
    """As `Product`, for MatMulInteger. The zero points are positions among the inputs."""

    epilogue: Expression
    a_zero_point: int | None
    b_zero_point: int | None


@dataclass(frozen=True, slots=True)
class FewBitProduct:
    """`epilogue(A @ B)` for MatMulNBits, or with a gate `epilogue(gate(A @ B) * (A @ C))`."""

    matrix: PackedMatrix
    # For B and any C, the positions of constant inputs: weights, scales and any zero points.
    weights: tuple[tuple[int, ...], ...]
    # A type that holds every scale exactly.
    scales: DType
    # Whether A, which is input 0, is rounded to int8 in blocks.
    rounds_rows: bool
    gate: Expression | None
    epilogue: Expression


@dataclass(frozen=True, slots=True)
class Heads:
    """Where an operand of attention has its [batch..., position, feature] axes."""

    # Transposing the operand by this gives that order.
    axes: tuple[int, ...]
    # How many query heads in a row share each of its heads.
    group: int = 1


@dataclass(frozen=True, slots=True)
class Attention:
    """`softmax(scores(Q @ K.T)) @ V` over inputs 0 to 2, of rank 2 to 4.

    Features lie innermost in the query, the value and the output; in the key, positions may.
    """

    query: Heads
    key: Heads
    value: Heads
    output: Heads
    # Its output is not rounded.
    scores: Expression
    # A row of weights that is NaN, as when all of it is masked, counts as zeros.
    zero_nan_rows: bool = False


@dataclass(frozen=True, slots=True)
class CachedAttention:
    """Appends new keys and values to each row's cache, and attends to that cache.

    Inputs 0 to 4 are the query, the new keys, the new values, the past keys and the past values.
    Outputs 1 and 2 are the pasts with what was appended, and share their memory: all four are
    views of a `KvBuffer`, and are not dense.
    """

    heads: int
    # The heads of the keys and values. Each serves an equal group of query heads.
    shared_heads: int
    # The features of a head in the query and keys, and in the values.
    depth: int
    features: int
    # Its output is not rounded.
    scores: Expression
    # For the output and inputs 0 to 2. None for GroupQueryAttention, whose other inputs and
    # attributes then hold too. Otherwise every query sees every key that `scores` does not mask.
    axes: tuple[Heads, Heads, Heads, Heads] | None = None
    zero_nan_rows: bool = False


@dataclass(frozen=True, slots=True)
class Normalization:
    """`epilogue(x / sqrt(mean(x * x) + epsilon))` over the last `axes` axes.

    x is the unrounded `prologue`, less its mean if `centred`.
    """

    prologue: Expression
    epilogue: Expression
    axes: int
    epsilon: float
    centred: bool
