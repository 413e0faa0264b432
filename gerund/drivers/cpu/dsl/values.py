"""Scalars and vectors with Python's operators. Arithmetic is IEEE, with no fast-math flag."""

from __future__ import annotations

from typing import NoReturn, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl.text import FunctionText, literal, overload_name, type_name
from gerund.graph import DType
from gerund.graph.dtypes import BOOL


class Val:
    """An immutable scalar (`lanes == 1`) or vector.

    Operands must have the same `dtype`; scalars and Python numbers are broadcast. `//` and `%`
    truncate as in C and need a divisor that cannot trap. Integers wrap.
    """

    __slots__ = ("dtype", "lanes", "name", "text")

    def __init__(self, text: FunctionText, name: str, dtype: DType, lanes: int = 1) -> None:
        self.text = text
        self.name = name
        self.dtype = dtype
        self.lanes = lanes

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def derive(self, instruction: str, dtype: DType | None = None, lanes: int = 0) -> Val:
        """The result of a raw instruction, of this type unless said."""
        dtype = self.dtype if dtype is None else dtype
        return Val(self.text, self.text.assign(instruction), dtype, lanes or self.lanes)

    def like(self, number: float) -> Val:
        return constant(self.text, number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Val:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot broadcast {self.type} to {lanes} lanes"
        vector = type_name(self.dtype, lanes)
        first = self.text.assign(f"insertelement {vector} poison, {self.typed}, i32 0")
        spread = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.derive(spread, lanes=lanes)

    def lane(self, index: int | Val) -> Val:
        if self.lanes == 1:
            return self
        at = index.typed if isinstance(index, Val) else f"i32 {index:d}"
        return self.derive(f"extractelement {self.typed}, {at}", lanes=1)

    def with_lane(self, index: int, scalar: Val) -> Val:
        if self.lanes == 1:
            return scalar
        return self.derive(f"insertelement {self.typed}, {scalar.typed}, i32 {index:d}")

    def to(self, dtype: DTypeLike) -> Val:
        """Convert as C does. A float that the integer type cannot hold gives some integer."""
        source, target = self.dtype, np.dtype(dtype)
        if target.kind == "b":
            return self if source.kind == "b" else self != 0
        if type_name(source) == type_name(target):
            return Val(self.text, self.name, target, self.lanes)
        wider = source.kind == "b" or target.itemsize > source.itemsize
        if source.kind == target.kind == "f":
            opcode = "fpext" if wider else "fptrunc"
        elif source.kind == "f":
            opcode = "fptosi" if target.kind == "i" else "fptoui"
        elif target.kind == "f":
            opcode = "sitofp" if source.kind == "i" else "uitofp"
        else:
            opcode = ("sext" if source.kind == "i" else "zext") if wider else "trunc"
        result = self.derive(f"{opcode} {self.typed} to {type_name(target, self.lanes)}", target)
        return result.derive(f"freeze {result.typed}") if opcode.endswith("i") else result

    def view(self, dtype: DTypeLike) -> Val:
        """The same bits as another type, in as many lanes as they fill."""
        target = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // target.itemsize
        return self.derive(f"bitcast {self.typed} to {type_name(target, lanes)}", target, lanes)

    def apply(self, intrinsic: str, *others: Operand) -> Val:
        """An LLVM intrinsic over one type, such as "sqrt", "floor", "roundeven" or "copysign"."""
        first, *rest = unify(self, *others)
        name = f"llvm.{intrinsic}.{overload_name(first.dtype, first.lanes)}"
        result = self.text.call(first.type, name, [(v.type, v.name) for v in (first, *rest)])
        return Val(self.text, result, first.dtype, first.lanes)

    def at_least(self, bound: Operand) -> Val:
        """The larger of the two, in one instruction. A NaN here stays; a NaN `bound` is ignored."""
        return select(self < bound, bound, self)

    def at_most(self, bound: Operand) -> Val:
        return select(self > bound, bound, self)

    def max(self, other: Operand) -> Val:
        """The larger of the two, or NaN if either is."""
        return self._keep_nan(other, self.at_least(other))

    def min(self, other: Operand) -> Val:
        return self._keep_nan(other, self.at_most(other))

    def is_nan(self) -> Val:
        return self != self

    def ceil_div(self, divisor: int | Val) -> Val:
        return (self + (divisor - 1)) // divisor

    def any(self) -> Val:
        """Whether some lane of a bool vector is set."""
        if self.lanes == 1:
            return self
        bits = self.text.assign(f"bitcast {self.typed} to i{self.lanes}")
        return self.derive(f"icmp ne i{self.lanes} {bits}, 0", lanes=1)

    def _keep_nan(self, other: Operand, result: Val) -> Val:
        if self.is_float and isinstance(other, Val):
            return select(other.is_nan(), other, result)
        return result

    def _binary(self, opcodes: str, left: Operand, right: Operand) -> Val:
        """`opcodes` are those for floats, signed and unsigned integers."""
        a, b = unify(left, right)
        opcode = opcodes.split(",")["fiu".find(self.dtype.kind)]
        assert opcode, f"no such operator for {self.dtype}"
        result = BOOL if "cmp" in opcode else a.dtype
        return a.derive(f"{opcode} {a.typed}, {b.name}", result)

    def __add__(self, other: Operand) -> Val:
        return self._binary("fadd,add,add", self, other)

    def __sub__(self, other: Operand) -> Val:
        return self._binary("fsub,sub,sub", self, other)

    def __rsub__(self, other: Operand) -> Val:
        return self._binary("fsub,sub,sub", other, self)

    def __mul__(self, other: Operand) -> Val:
        return self._binary("fmul,mul,mul", self, other)

    def __truediv__(self, other: Operand) -> Val:
        return self._binary("fdiv,,", self, other)

    def __rtruediv__(self, other: Operand) -> Val:
        return self._binary("fdiv,,", other, self)

    def __floordiv__(self, other: Operand) -> Val:
        return self._binary(",sdiv,udiv", self, other)

    def __rfloordiv__(self, other: Operand) -> Val:
        return self._binary(",sdiv,udiv", other, self)

    def __mod__(self, other: Operand) -> Val:
        return self._binary("frem,srem,urem", self, other)

    def __divmod__(self, other: Operand) -> tuple[Val, Val]:
        quotient = self // other
        return quotient, self - quotient * other

    def __and__(self, other: Operand) -> Val:
        return self._binary(",and,and", self, other)

    def __or__(self, other: Operand) -> Val:
        return self._binary(",or,or", self, other)

    def __xor__(self, other: Operand) -> Val:
        return self._binary(",xor,xor", self, other)

    def __lshift__(self, other: Operand) -> Val:
        return self._binary(",shl,shl", self, other)

    def __rshift__(self, other: Operand) -> Val:
        return self._binary(",ashr,lshr", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Val:
        return self.derive(f"fneg {self.typed}") if self.is_float else 0 - self

    def __invert__(self) -> Val:
        return self ^ -1

    def __abs__(self) -> Val:
        return self.apply("fabs") if self.is_float else select(self < 0, -self, self)

    def __lt__(self, other: Operand) -> Val:
        return self._binary("fcmp olt,icmp slt,icmp ult", self, other)

    def __le__(self, other: Operand) -> Val:
        return self._binary("fcmp ole,icmp sle,icmp ule", self, other)

    def __gt__(self, other: Operand) -> Val:
        return self._binary("fcmp ogt,icmp sgt,icmp ugt", self, other)

    def __ge__(self, other: Operand) -> Val:
        return self._binary("fcmp oge,icmp sge,icmp uge", self, other)

    def __eq__(self, other: Operand) -> Val:  # type: ignore[override]
        return self._binary("fcmp oeq,icmp eq,icmp eq", self, other)

    def __ne__(self, other: Operand) -> Val:  # type: ignore[override]
        return self._binary("fcmp une,icmp ne,icmp ne", self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("this value exists only at run time: use `when` or `select`")


Operand: TypeAlias = Val | float


def constant(text: FunctionText, number: float, dtype: DType, lanes: int = 1) -> Val:
    name = literal(number, dtype)
    return Val(text, name if lanes == 1 else f"splat ({type_name(dtype)} {name})", dtype, lanes)


def unify(*operands: Operand) -> list[Val]:
    """Bring operands, of which at least one is a `Val`, to one type."""
    values = [operand for operand in operands if isinstance(operand, Val)]
    widest = max(values, key=lambda value: value.lanes)
    assert all(v.dtype == widest.dtype for v in values), f"mixed: {[v.dtype for v in values]}"
    return [o.splat(widest.lanes) if isinstance(o, Val) else widest.like(o) for o in operands]


def select(condition: Val, if_true: Operand, if_false: Operand) -> Val:
    """Choose lane by lane. Both sides are computed, and at least one must be a `Val`."""
    a, b = unify(if_true, if_false)
    if condition.lanes > 1:
        a, b = a.splat(condition.lanes), b.splat(condition.lanes)
    return a.derive(f"select {condition.typed}, {a.typed}, {b.typed}")


def fma(a: Operand, b: Operand, c: Operand) -> Val:
    """a * b + c, rounded once wherever the CPU has the instruction."""
    x, y, z = unify(a, b, c)
    return x.apply("fmuladd", y, z) if x.is_float else x * y + z
