"""Finds GELU, SiLU and small powers among an expression's terms, however they are spelled."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations

import numpy as np
from numpy.polynomial import polynomial

from gerund.graph import Array, DType
from gerund.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALF_TYPES
from gerund.lower.expression import CONSTANT, Term

_TANH_SLOPE = math.sqrt(2 / math.pi)
# GELU is x / 2 * (1 + f(p(x))), for each function f with the coefficients of its polynomial p.
_GELU_SPELLINGS = (
    ("Erf", (0, math.sqrt(0.5)), "none"),
    ("Tanh", (0, _TANH_SLOPE, 0, _TANH_SLOPE * 0.044715), "tanh"),
)
_DEEPEST_POLYNOMIAL = 6


def recognise(terms: Sequence[Term], term: Term) -> Term:
    """A cheaper term that equals `term`, whose arguments are among `terms`; or `term` itself."""
    if term.op != "Mul" or not (term.dtype == FLOAT32 or term.dtype in HALF_TYPES):
        return term
    for x, gate in permutations(term.args):
        if terms[gate].op == "Sigmoid":
            line = _polynomial(terms, terms[gate].args[0], x)
            if line is not None and len(line) == 2 and line[0] == 0:
                return Term("Swish", term.dtype, (x,), (("alpha", float(line[1])),))
    for x, gate, half in _three_factors(terms, term):
        if _number(terms[half]) == 0.5 and (kind := _gelu_gate(terms, terms[gate], x)):
            return Term("Gelu", term.dtype, (x,), (("approximate", kind),))
    return term


def small_power(terms: Sequence[Term], term: Term) -> int | None:
    """2 or 3, if the term is such a power of a float."""
    if term.op != "Pow" or not (term.dtype.kind == "f" or term.dtype in HALF_TYPES):
        return None
    exponent = _number(terms[term.args[1]])
    return int(exponent) if exponent in (2, 3) else None


def without_dead_terms(terms: Sequence[Term]) -> tuple[list[Term], list[int]]:
    """The terms that the last one needs, renumbered, and where each of them was."""
    needed = {len(terms) - 1}
    for position in reversed(range(len(terms))):
        if position in needed:
            needed.update(terms[position].args)
    kept = sorted(needed)
    return [replace(terms[p], args=tuple(map(kept.index, terms[p].args))) for p in kept], kept


def _three_factors(terms: Sequence[Term], product: Term) -> Iterator[tuple[int, ...]]:
    for inner, outer in permutations(product.args):
        if terms[inner].op == "Mul":
            yield from permutations((*terms[inner].args, outer))


def _gelu_gate(terms: Sequence[Term], gate: Term, x: int) -> str | None:
    for one, curve in permutations(gate.args) if gate.op == "Add" else ():
        for function, expected, kind in _GELU_SPELLINGS:
            if _number(terms[one]) == 1 and terms[curve].op == function:
                found = _polynomial(terms, terms[curve].args[0], x)
                if found is not None and _agree(found, expected, gate.dtype):
                    return kind
    return None


def _agree(found: Array, expected: Sequence[float], dtype: DType) -> bool:
    """Whether they differ by no more than the rounding of the model's constants."""
    tolerance = {FLOAT16: 2**-10, BFLOAT16: 2**-7}.get(dtype, 5e-6)
    return len(found) == len(expected) and np.allclose(found, expected, rtol=tolerance, atol=0)


def _polynomial(terms: Sequence[Term], position: int, x: int, depth: int = 0) -> Array | None:
    """A term's coefficients as a polynomial in the term `x`, lowest power first."""
    term = terms[position]
    if position == x:
        return np.array([0.0, 1.0])
    if (number := _number(term)) is not None:
        return np.array([number]) if math.isfinite(number) else None
    if term.op not in ("Add", "Mul", "Div") or depth > _DEEPEST_POLYNOMIAL:
        return None
    left, right = (_polynomial(terms, arg, x, depth + 1) for arg in term.args)
    if left is None or right is None:
        return None
    if term.op == "Div":
        return left / right[0] if len(right) == 1 and right[0] else None
    return (polynomial.polyadd if term.op == "Add" else polynomial.polymul)(left, right)


def _number(term: Term) -> float | None:
    return float(term.constant) if term.op == CONSTANT else None
