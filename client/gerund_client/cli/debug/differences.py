"""How far two runs' tensors lie apart, and where they first diverge."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.graph.conversion import widened
from gerund.graph.dtypes import STRING
from gerund.wire.records import Record
from gerund_client.cli.debug import wording
from gerund_client.cli.text import counted, shape_text

# Masks differ between types: -1e4, -65504, -3.4e38 and -inf all mean the same.
_MASKED_BELOW = -5000.0
# Where the reference is all but zero, a relative error means nothing below this absolute one.
_NEGLIGIBLE = 1e-7
_RANDOM_TYPES = ("Random", "Bernoulli", "Multinomial")
_RANDOM = "random numbers"


@dataclass(frozen=True, slots=True)
class Difference:
    """Over the elements that are finite on both sides. `problem` is what they cannot show."""

    op_name: str
    op_type: str
    tensor_name: str
    shape: tuple[int, ...]
    recomputed: bool
    cosine: float
    relative_l2: float
    max_error: float
    problem: str
    diverges: bool

    def cells(self) -> list[str]:
        numbers = [f"{self.cosine:.6f}", f"{self.relative_l2:.2e}", f"{self.max_error:.2e}"]
        operator = self.op_type + "*" * self.recomputed
        return [self.tensor_name, operator, shape_text(self.shape), *numbers]


@dataclass(frozen=True, slots=True)
class Comparison:
    title: str
    reference: str
    tolerance: float
    tensors: Sequence[Difference]
    # Tensors whose name only this side has.
    unmatched: int

    @property
    def first(self) -> Difference | None:
        return next((tensor for tensor in self.tensors if tensor.diverges), None)

    @property
    def worst(self) -> Difference:
        return max(self.tensors, key=lambda t: (t.problem != _RANDOM, t.relative_l2))

    @property
    def verdict(self) -> str:
        if first := self.first:
            error = f"relative L2 {first.relative_l2:.3g}, cosine {first.cosine:.6f}"
            text = f"First to diverge: {first.op_type} {first.op_name!r} ({first.problem or error})"
            drawn = any(t.problem == _RANDOM for t in self.tensors[: self.tensors.index(first)])
            return text + "; the sides drew different random numbers before it" * drawn
        worst = self.worst
        return (
            f"No operator diverges; the largest relative L2 is {worst.relative_l2:.3g}, "
            f"at {worst.op_type} {worst.op_name!r}"
        )

    @property
    def extent(self) -> str:
        diverging = sum(tensor.diverges for tensor in self.tensors)
        text = f"{diverging:,} of {counted(len(self.tensors), 'tensor')} beyond {self.tolerance:g}"
        return text + f"; {self.unmatched:,} more have no counterpart" * bool(self.unmatched)


def differences(
    records: Iterable[Record], reference: Iterable[Record], tolerance: float
) -> tuple[list[Difference], int]:
    """For each tensor whose name both sides have, and how many only the first has."""
    wanted = {wording.label(record): record.array for record in reference}
    found, seen = [], set()
    for record in records:
        if (name := wording.label(record)) not in seen and record.array is not None:
            seen.add(name)
            if (array := wanted.pop(name, None)) is not None:
                found.append(_difference(record, record.array, array, tolerance))
    if not found:
        raise GerundError(Code.INVALID_ARGUMENT, "the two sides have no tensor's name in common")
    return found, len(seen) - len(found)


def _difference(record: Record, ours: Array, theirs: Array, tolerance: float) -> Difference:
    facts = record.op_name, record.op_type, wording.label(record), ours.shape, record.recomputed
    if ours.shape != theirs.shape:
        problem = f"its shape is {shape_text(ours.shape)}, against {shape_text(theirs.shape)}"
        return Difference(*facts, math.nan, math.inf, math.inf, problem, True)
    if STRING in (ours.dtype, theirs.dtype):
        if not (unequal := np.flatnonzero(ours != theirs)).size:
            return Difference(*facts, 1.0, 0.0, 0.0, "", False)
        first = f"{ours.flat[unequal[0]]!r:.40} against {theirs.flat[unequal[0]]!r:.40}"
        problem = f"it differs in {counted(unequal.size, 'string')}, first {first}"
        return Difference(*facts, math.nan, math.inf, math.inf, problem, True)
    a, b = _as_float64(ours), _as_float64(theirs)
    with np.errstate(all="ignore"):
        if record.masked:
            kept = ~((a < _MASKED_BELOW) & (b < _MASKED_BELOW))
            a, b = a[kept], b[kept]
        finite = np.isfinite(a) & np.isfinite(b)
        unlike = int((~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).sum())
        cosine, relative, largest = _measures(*((a, b) if finite.all() else (a[finite], b[finite])))
    problem = f"NaN or Inf differs in {counted(unlike, 'element')}" if unlike else ""
    diverges = bool(problem) or (relative > tolerance and largest > _NEGLIGIBLE)
    if diverges and record.op_type.startswith(_RANDOM_TYPES):
        problem, diverges = _RANDOM, False
    return Difference(*facts, cosine, relative, largest, problem, diverges)


def _measures(a: Array, b: Array) -> tuple[float, float, float]:
    """Cosine, relative L2 and the largest error."""
    if np.array_equal(a, b):
        return 1.0, 0.0, 0.0
    # Scaled, so that squares neither overflow nor vanish.
    scale = max(np.abs(a).max(), np.abs(b).max())
    a, b = a / scale, b / scale
    ours, theirs, error = (float(np.linalg.norm(x)) for x in (a, b, a - b))
    cosine = float(a @ b) / (ours * theirs) if ours and theirs else 0.0
    return cosine, error / theirs if theirs else math.inf, float(np.abs(a - b).max() * scale)


def _as_float64(array: Array) -> Array:
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    return widened(array).astype(np.float64).ravel()
