"""Typed pointers. Offsets count elements, and nothing needs more than element alignment."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl import halves
from gerund.drivers.cpu.dsl.text import FunctionText, overload_name, type_name
from gerund.drivers.cpu.dsl.values import Operand, Val, constant
from gerund.graph import DType
from gerund.graph.dtypes import BOOL, FLOAT32, HALF_TYPES, INT64


class Partial(NamedTuple):
    """Only the lanes set in `mask` touch memory; the others load as zero."""

    mask: Val


# All the lanes of a vector this wide, or some of them.
Lanes: TypeAlias = int | Partial


def lane_count(lanes: Lanes) -> int:
    return lanes.mask.lanes if isinstance(lanes, Partial) else lanes


def computed_as(dtype: DType) -> DType:
    """The type in registers of elements that memory holds as `dtype`."""
    return FLOAT32 if dtype in HALF_TYPES else dtype


class Pointer:
    """float16 and bfloat16 load as float32 and are rounded when stored."""

    __slots__ = ("_bits", "dtype", "name", "text")

    def __init__(self, text: FunctionText, name: str, dtype: DTypeLike) -> None:
        self.text = text
        self.name = name
        self.dtype: DType = np.dtype(dtype)
        is_raw = self.dtype in HALF_TYPES or self.dtype == BOOL
        self._bits: DType = np.dtype(f"u{self.dtype.itemsize}") if is_raw else self.dtype

    @staticmethod
    def at(address: Val, dtype: DTypeLike) -> Pointer:
        return Pointer(address.text, address.text.assign(f"inttoptr {address.typed} to ptr"), dtype)

    @property
    def address(self) -> Val:
        return Val(self.text, self.text.assign(f"ptrtoint ptr {self.name} to i64"), INT64)

    def view(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.text, self.name, dtype)

    def where(self, condition: Val, otherwise: Pointer) -> Pointer:
        """This pointer if the condition holds, else the other."""
        choice = f"select {condition.typed}, ptr {self.name}, ptr {otherwise.name}"
        return Pointer(self.text, self.text.assign(choice), self.dtype)

    def __add__(self, offset: int | Val) -> Pointer:
        if isinstance(offset, Val):
            index = offset.to(INT64).typed
        elif offset:
            index = f"i64 {offset:d}"
        else:
            return self
        moved = f"getelementptr {type_name(self._bits)}, ptr {self.name}, {index}"
        return Pointer(self.text, self.text.assign(moved), self.dtype)

    def __getitem__(self, offset: int | Val) -> Val:
        return self.load(offset, 1)

    def __setitem__(self, offset: int | Val, value: Operand) -> None:
        self.store(offset, value)

    def load(self, offset: int | Val, lanes: Lanes) -> Val:
        count, at = lane_count(lanes), (self + offset).name
        vector = type_name(self._bits, count)
        if isinstance(lanes, Partial):
            callee = f"llvm.masked.load.{overload_name(self._bits, count)}.p0"
            arguments = [("ptr", at), (lanes.mask.type, lanes.mask.name)]
            name = self.text.call(vector, callee, [*arguments, (vector, "zeroinitializer")])
        else:
            name = self.text.assign(f"load {vector}, ptr {at}, align 1")
        return self._decode(Val(self.text, name, self._bits, count))

    def store(self, offset: int | Val, value: Operand, lanes: Lanes | None = None) -> None:
        """Store all of `value`, or broadcast it to `lanes` and store those."""
        if not isinstance(value, Val):
            value = constant(self.text, value, computed_as(self.dtype))
        bits = self._encode(value if lanes is None else value.splat(lane_count(lanes)))
        at = (self + offset).name
        if isinstance(lanes, Partial):
            callee = f"llvm.masked.store.{overload_name(bits.dtype, bits.lanes)}.p0"
            arguments = [(bits.type, bits.name), ("ptr", at), (lanes.mask.type, lanes.mask.name)]
            self.text.call("void", callee, arguments)
        else:
            self.text.do(f"store {bits.typed}, ptr {at}, align 1")

    def rounded(self, value: Val) -> Val:
        """What a load gives after `value` was stored here."""
        return self._decode(self._encode(value))

    def prefetch(self, offset: int | Val, *, locality: int = 3, write: bool = False) -> None:
        """Any address is safe. `locality` is 3 for L1, 2 for L2, 1 for L3, 0 for a single use."""
        hints = [("i32", f"{hint:d}") for hint in (write, locality, 1)]
        self.text.call("void", "llvm.prefetch.p0", [("ptr", (self + offset).name), *hints])

    def copy_from(self, source: Pointer, count: Val) -> None:
        """The C library's memcpy of `count` elements, which is the fastest for long runs."""
        size = (count * self.dtype.itemsize).name
        arguments = [("ptr", self.name), ("ptr", source.name), ("i64", size), ("i1", "false")]
        self.text.call("void", "llvm.memcpy.p0.p0.i64", arguments)

    def atomic_load(self, ordering: str = "seq_cst") -> Val:
        load = f"load atomic {type_name(self.dtype)}, ptr {self.name} {ordering}"
        return Val(self.text, self.text.assign(f"{load}, align {self.dtype.itemsize}"), self.dtype)

    def atomic_store(self, value: Operand, ordering: str = "seq_cst") -> None:
        store = f"store atomic {self._element(value)}, ptr {self.name} {ordering}"
        self.text.do(f"{store}, align {self.dtype.itemsize}")

    def atomic(self, operation: str, value: Operand, ordering: str = "seq_cst") -> Val:
        """Apply "add", "sub", "or", "xchg" or "max", and return what was there before."""
        update = f"atomicrmw {operation} ptr {self.name}, {self._element(value)} {ordering}"
        return Val(self.text, self.text.assign(update), self.dtype)

    def _element(self, value: Operand) -> str:
        return (value if isinstance(value, Val) else constant(self.text, value, self.dtype)).typed

    def _decode(self, bits: Val) -> Val:
        return halves.widen(bits, self.dtype) if self.dtype in HALF_TYPES else bits.to(self.dtype)

    def _encode(self, value: Val) -> Val:
        assert value.dtype == computed_as(self.dtype), f"storing {value.dtype} as {self.dtype}"
        return (
            halves.narrow(value, self.dtype) if self.dtype in HALF_TYPES else value.to(self._bits)
        )
