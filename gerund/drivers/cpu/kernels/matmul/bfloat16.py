"""Products of bfloat16 factors with float32 sums.

The instructions multiply two neighbouring elements of depth at once. Such a pair travels as the
bits of one float32, so rows and panels are those of a float32 product of half the depth.
"""

from dataclasses import dataclass

import numpy as np

from gerund.drivers.cpu.dsl import Val
from gerund.drivers.cpu.kernel import Context
from gerund.graph import Array
from gerund.graph.dtypes import BFLOAT16, FLOAT32


@dataclass(frozen=True)
class PairDot:
    """vdpbf16ps or bfdot: adds to each lane of `total` the dot product of that lane's pairs."""

    def __call__(self, left: Val, right: Val, total: Val) -> Val:
        text, pairs = total.text, f"<{2 * total.lanes} x bfloat>"
        if text.machine.is_x86:
            name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * total.lanes}"
        else:
            name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
        # An x86 instruction can broadcast only its last operand from memory.
        factors = [(pairs, text.assign(f"bitcast {v.typed} to {pairs}")) for v in (right, left)]
        result = text.call(total.type, name, [(total.type, total.name), *factors])
        return Val(text, result, FLOAT32, total.lanes)


def pair_dot(context: Context) -> PairDot | None:
    """None where the model multiplies in float32."""
    return PairDot() if context.bfloat16 else None


def pack_pairs(matrix: Array) -> Array:
    """[..., depth, columns] as [..., pairs, columns]. A zero completes an odd depth."""
    *batch, depth, columns = matrix.shape
    pairs = np.zeros((*batch, (depth + 1) // 2, columns, 2), BFLOAT16)
    with np.errstate(all="ignore"):
        pairs[..., 0] = matrix[..., 0::2, :]
        pairs[..., : depth // 2, :, 1] = matrix[..., 1::2, :]
    return pairs.view(FLOAT32)[..., 0]
