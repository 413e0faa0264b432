"""Dimensions: plain integers, or polynomials in sizes that only a request fixes."""

from __future__ import annotations

import hashlib
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NoReturn, TypeAlias, cast

_Terms: TypeAlias = Mapping[tuple[str, ...], int]
_UNKNOWN_MARK = "\0"


class NotStatic(Exception):
    """A shape rule asked for the value of a size that only a request will tell."""


class _Derived(str):
    """A factor that is a function of other sizes. Its text is a digest of them."""

    function: str
    operands: tuple[Dim, ...]
    # The plain factors that it depends on, at any depth.
    sources: frozenset[str]


class Symbol:
    """A size that is not known yet. Two symbols are `==` only when they provably are equal.

    Arithmetic works. Ordering and conversion to `int` raise `NotStatic`, so a shape rule that
    is written for integers gives up on its own where it cannot decide.
    """

    def __init__(self, terms: _Terms) -> None:
        self._terms = terms

    @staticmethod
    def named(name: str) -> Symbol:
        return Symbol({(name,): 1})

    @staticmethod
    def unknown() -> Symbol:
        """A size that equals no other."""
        return Symbol.named(_UNKNOWN_MARK + secrets.token_hex(8))

    @staticmethod
    def derived(function: str, *operands: Dim) -> Symbol:
        """A size that equals only the same function of the same operands."""
        spelled = repr([function, *(sorted(_terms_of(dim).items()) for dim in operands)])
        factor = _Derived(_UNKNOWN_MARK + hashlib.blake2b(spelled.encode()).hexdigest()[:32])
        factor.function, factor.operands = function, operands
        factor.sources = frozenset().union(*map(_sources, operands))
        return Symbol.named(factor)

    def operands_of(self, function: str) -> tuple[Dim, ...]:
        """What `derived` made this symbol from; empty unless it was with that function."""
        factor = self.factor
        is_match = isinstance(factor, _Derived) and factor.function == function
        return cast(_Derived, factor).operands if is_match else ()

    @property
    def factor(self) -> str | None:
        """The one factor that this symbol is; None for an expression."""
        (factors, coefficient), *others = self._terms.items()
        return None if others or coefficient != 1 or len(factors) != 1 else factors[0]

    @cached_property
    def name(self) -> str | None:
        """The name given to `named`; None for an unknown size or an expression."""
        factor = self.factor
        return None if factor is None or _UNKNOWN_MARK in factor else factor

    @property
    def is_nonnegative(self) -> bool:
        return all(coefficient > 0 for coefficient in self._terms.values())

    @property
    def terms(self) -> _Terms:
        """The coefficient of each product of names."""
        return self._terms

    def __add__(self, other: Dim) -> Dim:
        return _sum([*self._terms.items(), *_terms_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        return _sum(
            (tuple(sorted(left + right)), a * b)
            for left, a in self._terms.items()
            for right, b in _terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if self == other:
            return 1
        exact = _divide_exactly(self._terms, _terms_of(other))
        return Symbol.derived("//", self, other) if exact is None else exact

    def __rfloordiv__(self, other: Dim) -> Dim:
        return Symbol.derived("//", other, self)

    def _undecided(self, *_: object) -> NoReturn:
        raise NotStatic

    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __rmod__ = _undecided
    __truediv__ = __rtruediv__ = __index__ = __int__ = __float__ = __bool__ = _undecided

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self._terms == other._terms

    def __hash__(self) -> int:
        return hash(frozenset(self._terms.items()))

    def __repr__(self) -> str:
        text = "+".join(
            "*".join(factors if coefficient == 1 and factors else (str(coefficient), *factors))
            for factors, coefficient in sorted(self._terms.items(), reverse=True)
        )
        return "?" if _UNKNOWN_MARK in text else text


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def is_static(shape: Shape | None) -> bool:
    return shape is not None and not any(isinstance(dim, Symbol) for dim in shape)


def mentions(dim: Dim, size: Symbol) -> bool:
    """Whether `dim` is computed from that named size."""
    return size.name in _sources(dim)


def any_integer(size: Symbol) -> Dim:
    """An unknown integer that depends on `size` and may be negative.

    A plain symbol is taken to be 0 or more, so this is the difference of two.
    """
    return size - Symbol.derived("negative part", size)


def is_nonnegative(dim: Dim) -> bool:
    """Whether it is certain that `dim` is 0 or more."""
    return dim.is_nonnegative if isinstance(dim, Symbol) else dim >= 0


def format_shape(shape: Iterable[Dim] | None) -> str:
    return "[...]" if shape is None else f"[{', '.join(map(str, shape))}]"


def _terms_of(dim: Dim) -> _Terms:
    return dim._terms if isinstance(dim, Symbol) else {(): int(dim)}


def _sources(dim: Dim) -> frozenset[str]:
    factors = (factor for term in _terms_of(dim) for factor in term)
    return frozenset().union(*(f.sources if isinstance(f, _Derived) else {f} for f in factors))


def _sum(terms: Iterable[tuple[tuple[str, ...], int]]) -> Dim:
    total: Counter[tuple[str, ...]] = Counter()
    for factors, coefficient in terms:
        total[factors] += coefficient
    kept = {factors: coefficient for factors, coefficient in total.items() if coefficient}
    return Symbol(kept) if any(kept) else kept.get((), 0)


def _divide_exactly(dividend: _Terms, divisor: _Terms) -> Dim | None:
    """Long division of polynomials; None if something remains."""
    lead = max(divisor, key=_degree_order)
    quotient: Dim = 0
    rest: Dim = Symbol(dividend)
    while rest != 0:
        terms = _terms_of(rest)
        top = max(terms, key=_degree_order)
        if not divisor[lead] or terms[top] % divisor[lead] or Counter(lead) - Counter(top):
            return None
        factors = tuple(sorted((Counter(top) - Counter(lead)).elements()))
        step = _sum([(factors, terms[top] // divisor[lead])])
        quotient += step
        rest -= step * _sum(divisor.items())
    return quotient


def _degree_order(factors: tuple[str, ...]) -> tuple[int, tuple[str, ...]]:
    return len(factors), factors[::-1]
