"""How far two tensors lie apart."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gerund.graph import Array
from gerund.graph.conversion import widened
from gerund.graph.dtypes import STRING
from gerund.wire.records import Record
from gerund_client.cli.debug import wording
from gerund_client.cli.text import counted, shape_text

RANDOM = "random numbers"

# Masks differ between types: -1e4, -65504, -3.4e38 and -inf all mean the same.
_MASKED_BELOW = -5000.0
# Where the reference is all but zero, a relative error means nothing below this absolute one.
_NEGLIGIBLE = 1e-7
_RANDOM_TYPES = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True, slots=True)
class Difference:
    """Over the elements that are finite on both sides. `problem` is what they cannot show."""

    op_name: str
    op_type: str
    module: str
    source: str
    tensor_name: str
    shape: tuple[int, ...]
    recomputed: bool
    cosine: float = math.nan
    relative_l2: float = math.inf
    max_error: float = math.inf
    problem: str = ""
    diverges: bool = True
    # How many elements differ, for integers, booleans and strings.
    mismatches: int | None = None
    # The relative L2 error that is left when the operator gets the reference's inputs, and the
    # one that its own inputs add. None where they were not told apart.
    own_error: float | None = None
    inherited_error: float | None = None
    # Whether it would diverge on the reference's inputs too.
    is_origin: bool = False
    # Among several origins: the outputs' relative L2 error if this were the model's only error.
    effect: float | None = None

    @property
    def remark(self) -> str:
        unequal = f"it differs in {counted(self.mismatches, 'element')}" if self.mismatches else ""
        return self.problem or unequal

    @property
    def operator(self) -> str:
        return f"{self.op_type} {self.op_name!r}{wording.provenance_text(self.module, self.source)}"

    def cells(self) -> list[str]:
        errors = self.relative_l2, self.own_error, self.inherited_error, self.max_error
        return [
            *(self.tensor_name, self.op_type + "*" * self.recomputed, shape_text(self.shape)),
            *(f"{self.cosine:.6f}", *("-" if e is None else f"{e:.2e}" for e in errors)),
        ]


def difference(
    record: Record, ours: Array, theirs: Array, tolerance: float, kept: Array | None = None
) -> Difference:
    """`record` describes the tensor. `kept` broadcasts to it, and is false where not to look."""
    found = Difference(
        *(record.op_name, record.op_type, record.module, record.source),
        *(wording.label(record), ours.shape, record.recomputed),
    )
    if ours.shape != theirs.shape:
        problem = f"its shape is {shape_text(ours.shape)}, against {shape_text(theirs.shape)}"
        return replace(found, problem=problem)
    if kept is not None:
        kept = np.broadcast_to(kept, ours.shape)
        ours, theirs = ours[kept], theirs[kept]
    if STRING in (ours.dtype, theirs.dtype):
        return _of_strings(found, ours, theirs)
    found = _of_numbers(found, ours, theirs, tolerance, masked=record.masked)
    if found.diverges and record.op_type.startswith(_RANDOM_TYPES):
        return replace(found, problem=RANDOM, diverges=False)
    return found


def _of_strings(found: Difference, ours: Array, theirs: Array) -> Difference:
    if not (unequal := np.flatnonzero(ours != theirs)).size:
        return replace(
            found, cosine=1.0, relative_l2=0.0, max_error=0.0, diverges=False, mismatches=0
        )
    first = f"{ours.flat[unequal[0]]!r:.40} against {theirs.flat[unequal[0]]!r:.40}"
    problem = f"it differs in {counted(unequal.size, 'string')}, first {first}"
    return replace(found, problem=problem, mismatches=unequal.size)


def _of_numbers(
    found: Difference, ours: Array, theirs: Array, tolerance: float, *, masked: bool
) -> Difference:
    a, b = _as_float64(ours), _as_float64(theirs)
    unlike = 0
    with np.errstate(all="ignore"):
        if masked:
            kept = ~((a < _MASKED_BELOW) & (b < _MASKED_BELOW))
            a, b = a[kept], b[kept]
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            unlike = int((~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum())
            a, b = a[finite], b[finite]
        cosine, relative, largest = _measures(a, b)
    diverges = bool(unlike) or (relative > tolerance and largest > _NEGLIGIBLE)
    mismatches = None
    if ours.dtype.kind in "biu" and theirs.dtype.kind in "biu":
        mismatches = int(np.count_nonzero(ours != theirs))
        # These are indices, labels and sizes, which are never nearly right. Narrower integers
        # may be quantised numbers.
        diverges |= bool(mismatches) and ours.itemsize == 8
    return replace(
        found,
        cosine=cosine,
        relative_l2=relative,
        max_error=largest,
        problem=f"NaN or Inf differs in {counted(unlike, 'element')}" if unlike else "",
        diverges=diverges,
        mismatches=mismatches,
    )


def _measures(a: Array, b: Array) -> tuple[float, float, float]:
    """Cosine, relative L2 and the largest error. It overwrites both arrays."""
    if np.array_equal(a, b):
        return 1.0, 0.0, 0.0
    # Scaled, so that squares neither overflow nor vanish.
    scale = max(a.max(), -a.min(), b.max(), -b.min())
    a /= scale
    b /= scale
    ours, theirs = math.sqrt(_dot(a, a)), math.sqrt(_dot(b, b))
    cosine = _dot(a, b) / (ours * theirs) if ours and theirs else 0.0
    a -= b
    relative = math.sqrt(_dot(a, a)) / theirs if theirs else math.inf
    return cosine, relative, float(max(a.max(), -a.min()) * scale)


def _dot(a: Array, b: Array) -> float:
    # BLAS would wake its threads for each of these.
    return float(np.einsum("i,i", a, b))


def _as_float64(array: Array) -> Array:
    """A flat copy."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    return widened(array).astype(np.float64, order="C").ravel()
