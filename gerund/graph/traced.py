"""Integers that record their arithmetic, so that a plan made for one request fits others.

Shape rules and `bind` run on `Traced` integers as they would on plain ones. Arithmetic and
comparisons become instructions of a `SizeProgram`. Whatever needs a definite answer adds a guard:
`if` checks that its condition stays the same, and `int`, `range`, `float` or `hash` that the value
does. So any code is right, and `least`, `most` and `pick` only spare it guards.
"""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from numbers import Integral, Number
from typing import Any, cast

import numpy as np

# The interpreter gives up on results of this size, well before an int64 would wrap.
LIMIT = 2**62
# So a result that comes near it is not traced at all.
_LARGEST = LIMIT // 2
_INT64_RANGE = range(-(2**63), 2**63)


class Op(IntEnum):
    """As in Python: division rounds down, and a comparison gives 0 or 1."""

    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    REMAINDER = 4
    LEAST = 5
    MOST = 6
    LESS = 7
    AT_MOST = 8
    EQUAL = 9
    UNEQUAL = 10
    AND = 11
    OR = 12
    # Ends the program unless its operands are equal.
    GUARD = 13


_FUNCTIONS: tuple[Callable[[Any, Any], Any], ...] = (
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max,
    operator.lt, operator.le, operator.eq, operator.ne, operator.and_, operator.or_,
)  # fmt: skip
_COMPARISONS = frozenset({Op.LESS, Op.AT_MOST, Op.EQUAL, Op.UNEQUAL})


class SizeProgram:
    """Straight-line integer code that computes every size of a plan from those of a request.

    An instruction is four numbers in `code`: an `Op`, and the positions in `values` of its result
    and its two operands. `values` starts with the inputs, and holds the constants too. It is
    replaced, never overwritten, when another request passes all guards.
    """

    def __init__(self, inputs: Iterable[int]) -> None:
        self.code = array("i")
        self.values = array("q", inputs)
        self.inputs = [cast(int, Traced(self, index)) for index in range(len(self.values))]
        self.is_recording = False
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[int, int, int], Traced] = {}

    @property
    def length(self) -> int:
        return len(self.code) // 4

    @contextmanager
    def recording(self) -> Iterator[None]:
        """At all other times, a traced integer is just its value for the latest request."""
        self.is_recording = True
        try:
            yield
        finally:
            self.is_recording = False

    def apply(self, op: Op, left: Any, right: Any) -> Any:
        """One operand is traced. Equal work is recorded once."""
        if not self.is_recording:
            return _FUNCTIONS[op](current(left), current(right))
        a, b = self._position(left), self._position(right)
        result = self._results.get((op, a, b))
        if result is not None:
            return result
        if (
            a < 0
            or b < 0
            or abs(value := _FUNCTIONS[op](self.values[a], self.values[b])) > _LARGEST
        ):
            return _FUNCTIONS[op](_pinned(left), _pinned(right))
        result = self._results[op, a, b] = Traced(self, len(self.values), op in _COMPARISONS)
        self.values.append(value)
        self.code.extend((op, result.position, a, b))
        return result

    def guard(self, position: int) -> None:
        """Admit only requests that give this value as it is now."""
        self.code.extend((Op.GUARD, position, position, self._position(self.values[position])))

    def _position(self, number: Any) -> int:
        """Negative for what is no int64."""
        if type(number) is Traced:
            assert number.program is self, "a traced integer was kept from another plan"
            return number.position
        if type(number) is not int:
            if not isinstance(number, Integral):
                return -1
            number = int(number)
        position = self._constants.get(number)
        if position is None:
            if number not in _INT64_RANGE:
                return -1
            position = self._constants[number] = len(self.values)
            self.values.append(number)
        return position


def _binary(op: Op, *, flipped: bool = False, neutral: int | None = None) -> Any:
    has_zero, is_trivial_on_itself = op is Op.MULTIPLY, op in (Op.SUBTRACT, *_COMPARISONS)

    def method(self: Traced, other: Any) -> Any:
        program = self.program
        if type(other) is int:
            if other == neutral:
                return self if program.is_recording else current(self)
            if has_zero and not other:
                return 0
        elif type(other) is Traced:
            if is_trivial_on_itself and other is self:
                return _FUNCTIONS[op](0, 0)
        elif not isinstance(other, Number | np.bool_ | np.ndarray):
            return NotImplemented
        return program.apply(op, other, self) if flipped else program.apply(op, self, other)

    return method


def _pinning(name: str) -> Any:
    return lambda self, *others: getattr(operator, name)(int(self), *others)


def _pinning_right(name: str) -> Any:
    return lambda self, other: getattr(operator, name)(other, int(self))


class Traced:
    """An integer that depends on the request. Annotations call it `int`."""

    __slots__ = ("_is_guarded", "_is_truth", "position", "program")

    # `isinstance(size, int)` tells a known size from a `Symbol`, and rules skip their checks for
    # the latter. A subclass of int would not do: C code would read its value without a guard.
    __class__ = int  # type: ignore[assignment]

    def __init__(self, program: SizeProgram, position: int, is_truth: bool = False) -> None:
        self.program, self.position = program, position
        self._is_truth, self._is_guarded = is_truth, False

    def __index__(self) -> int:
        program = self.program
        if program.is_recording and not self._is_guarded:
            self._is_guarded = True
            program.guard(self.position)
        return program.values[self.position]

    def __bool__(self) -> bool:
        return self.__index__() != 0 if self._is_truth else bool(self != 0)

    def __float__(self) -> float:
        return float(int(self))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def __format__(self, spec: str) -> str:
        return format(int(self), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(int(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*map(_pinned, inputs), **options)

    def __neg__(self) -> Any:
        return self.program.apply(Op.SUBTRACT, 0, self)

    def __pos__(self) -> Any:
        return self + 0

    def __abs__(self) -> Any:
        return self.program.apply(Op.MOST, self, -self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    __int__ = __ceil__ = __floor__ = __trunc__ = __index__
    __add__ = __radd__ = _binary(Op.ADD, neutral=0)
    __sub__ = _binary(Op.SUBTRACT, neutral=0)
    __rsub__ = _binary(Op.SUBTRACT, flipped=True)
    __floordiv__ = _binary(Op.DIVIDE, neutral=1)
    __rfloordiv__ = _binary(Op.DIVIDE, flipped=True)
    __mod__ = _binary(Op.REMAINDER)
    __rmod__ = _binary(Op.REMAINDER, flipped=True)
    # A sequence times a size ends up in `__index__`.
    __mul__ = __rmul__ = _binary(Op.MULTIPLY, neutral=1)
    __lt__, __gt__ = _binary(Op.LESS), _binary(Op.LESS, flipped=True)
    __le__, __ge__ = _binary(Op.AT_MOST), _binary(Op.AT_MOST, flipped=True)
    __eq__, __ne__ = _binary(Op.EQUAL), _binary(Op.UNEQUAL)
    __and__ = __rand__ = _binary(Op.AND)
    __or__ = __ror__ = _binary(Op.OR, neutral=0)
    __truediv__, __rtruediv__ = _pinning("truediv"), _pinning_right("truediv")
    __pow__, __rpow__ = _pinning("pow"), _pinning_right("pow")
    __lshift__, __rlshift__ = _pinning("lshift"), _pinning_right("lshift")
    __rshift__, __rrshift__ = _pinning("rshift"), _pinning_right("rshift")


def _pinned(number: Any) -> Any:
    return int(number) if type(number) is Traced else number


def is_traced(number: object) -> bool:
    return type(number) is Traced


def current(number: Any) -> int:
    """The value for the request in hand. It adds no guard, so nothing may be decided by it."""
    return number.program.values[number.position] if type(number) is Traced else cast(int, number)


def identity(number: Any) -> Any:
    """A key that adds no guard. Two integers with equal keys are equal in every request."""
    return (number.position,) if type(number) is Traced else number


def _extreme(op: Op, a: Any, b: Any) -> Any:
    traced = a if type(a) is Traced else b
    if a is b or type(traced) is not Traced:
        return _FUNCTIONS[op](a, b)
    return traced.program.apply(op, a, b)


def least(first: int, *others: int) -> int:
    """`min` without a guard."""
    for other in others:
        first = _extreme(Op.LEAST, first, other)
    return first


def most(first: int, *others: int) -> int:
    """`max` without a guard."""
    for other in others:
        first = _extreme(Op.MOST, first, other)
    return first


def pick(condition: bool, if_true: int, if_false: int) -> int:
    """A conditional expression without a guard. Join comparisons with `&` and `|`."""
    if type(cast(Any, condition)) is Traced:
        return if_false + (if_true - if_false) * condition
    return if_true if condition else if_false


def may_hold(condition: bool) -> bool:
    """Whether some request could meet it. In the others, its work should get no tiles."""
    return is_traced(condition) or condition


def require(condition: bool) -> None:
    """Let the plan serve only requests for which this holds, as it does now."""
    if not condition:
        raise AssertionError("a plan must fit the request that it is made for")
