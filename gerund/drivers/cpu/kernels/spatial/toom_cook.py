"""The matrices of Winograd's minimal filtering along one axis, and code that applies them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from gerund.drivers.cpu.dsl import Val, fma

Row: TypeAlias = Sequence[Fraction]
Matrix: TypeAlias = Sequence[Row]

# Small points, in pairs of opposite sign, keep both the rounding error and the work low.
_POINTS = tuple(map(Fraction, ("0", "1", "-1", "2", "-2", "1/2", "-1/2", "3/2", "-3/2")))
MOST_POINTS = len(_POINTS) + 1


@dataclass(frozen=True)
class Minimal:
    """F(outputs, taps): `result @ ((filter @ weights) * (data @ inputs))`.

    With a stride, the taps of each remainder form a filter of their own, and the results add up.
    """

    outputs: int
    taps: int
    stride: int = 1

    @property
    def span(self) -> int:
        """How many inputs a tile reads."""
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def points(self) -> int:
        """How many multiplications a tile takes."""
        return self.taps + min(self.stride, self.taps) * (self.outputs - 1)

    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        """Data [points, span], filter [points, taps] and result [outputs, points]."""
        data, weights, results = [], [], []
        for remainder in range(min(self.stride, self.taps)):
            taps = len(range(remainder, self.taps, self.stride))
            for inputs, tap_row, result in _points(self.outputs, taps):
                data.append(self._spread(inputs, remainder, self.span))
                weights.append(self._spread(tap_row, remainder, self.taps))
                results.append(result)
        return data, weights, list(zip(*results, strict=True))

    def _spread(self, row: Row, first: int, length: int) -> Row:
        spread = [Fraction(0)] * length
        spread[first : first + len(row) * self.stride : self.stride] = row
        return spread


def _points(outputs: int, taps: int) -> list[tuple[Row, Row, Row]]:
    """For each multiplication, how it weighs the inputs and the taps and enters the outputs."""
    count = outputs + taps - 1
    if taps == 1 or outputs == 1:
        return [
            (_unit(i, count), _unit(i % taps, taps), _unit(i % outputs, outputs))
            for i in range(count)
        ]
    finite = _POINTS[: count - 1]
    rows: list[tuple[Row, Row, Row]] = []
    for point in finite:
        others = [other for other in finite if other != point]
        scale = math.prod(point - other for other in others)
        powers = [point**n for n in range(count)]
        result = [power / scale for power in powers[:outputs]]
        rows.append(([*_with_roots(others), Fraction(0)], powers[:taps], result))
    # The point at infinity takes the leading coefficients.
    return [*rows, (_with_roots(finite), _unit(taps - 1, taps), _unit(outputs - 1, outputs))]


def _unit(index: int, length: int) -> Row:
    return [Fraction(i == index) for i in range(length)]


def _with_roots(roots: Sequence[Fraction]) -> Row:
    """The coefficients of the monic polynomial, lowest first."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([Fraction(0), *coefficients], [*coefficients, Fraction(0)], strict=True)
        coefficients = [raised - root * kept for raised, kept in pairs]
    return coefficients


def transform(matrix: Matrix, values: Sequence[Val]) -> list[Val]:
    """`matrix @ values`. Neighbouring rows or columns that differ only in signs share sums."""
    columns, terms = [list(column) for column in zip(*matrix, strict=True)], list(values)
    for i in range(len(columns) - 1):
        if _are_mirrored(columns[i], columns[i + 1]):
            columns[i : i + 2] = _even_and_odd(columns[i], columns[i + 1])
            terms[i : i + 2] = terms[i] + terms[i + 1], terms[i] - terms[i + 1]
    rows = list(zip(*columns, strict=True))
    results: list[Val] = []
    while len(results) < len(rows):
        row, *rest = rows[len(results) :]
        if rest and _are_mirrored(row, rest[0]):
            even, odd = _even_and_odd(row, rest[0])
            scale = next(weight for weight in reversed(odd) if weight)
            halves = combine(even, terms), combine([weight / scale for weight in odd], terms)
            results += (combine((Fraction(1), sign * scale), halves) for sign in (1, -1))
        else:
            results.append(combine(row, terms))
    return results


def combine(weights: Row, values: Sequence[Val]) -> Val:
    """The weighted sum, with no multiplication by 0, 1 or -1."""
    terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    if weight != 1:
        total = total * float(weight)
    for weight, value in rest:
        if abs(weight) == 1:
            total = total + value if weight > 0 else total - value
        else:
            total = fma(value, float(weight), total)
    return total


def _are_mirrored(a: Row, b: Row) -> bool:
    return all(abs(x) == abs(y) for x, y in zip(a, b, strict=True)) and all(
        map(any, _even_and_odd(a, b))
    )


def _even_and_odd(a: Row, b: Row) -> list[list[Fraction]]:
    return [[(x + sign * y) / 2 for x, y in zip(a, b, strict=True)] for sign in (1, -1)]
