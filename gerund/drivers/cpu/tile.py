"""The native function that computes one tile: its arguments, its guard and its faults."""

from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl import Code, Lanes, Partial, Pointer, Val, Variable, select
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import FLOAT32, FLOAT64, INT64

# Bits of the status that a tile returns.
TRIPPED = 1
FAULTED = 2

_PARAMETERS = (
    "ptr noalias readonly %pointers, ptr noalias readonly %integers, "
    "i64 %tile, i64 %previous, ptr %scratch, ptr %fault"
)


class TileCode(Code):
    """`pointer` and `integer` hand out a phase's `buffers` and `integers`, each in order."""

    def __init__(self, machine: Machine, guard: bool) -> None:
        super().__init__(machine)
        self.guard = guard
        self.tile = Val(self.text, "%tile", INT64)
        # The tile of this phase that the same thread ran last, or -1. What that tile left in
        # the thread's scratch memory is still there.
        self.previous_tile = Val(self.text, "%previous", INT64)
        self._pointers = self._integers = 0
        self._status = self.variable(0)
        self._noted: dict[str, Variable] = {}

    def pointer(self, dtype: DTypeLike) -> Pointer:
        self._pointers += 1
        return self.pointer_at(self._pointers - 1, dtype)

    def pointer_at(self, position: int | Val, dtype: DTypeLike) -> Pointer:
        slot = Pointer(self.text, "%pointers", INT64) + position
        return Pointer(self.text, self.text.assign(f"load ptr, ptr {slot.name}"), dtype)

    def integer(self) -> Val:
        self._integers += 1
        return Pointer(self.text, "%integers", INT64)[self._integers - 1]

    def integers(self, count: int) -> list[Val]:
        return [self.integer() for _ in range(count)]

    def real(self, dtype: DTypeLike = FLOAT32) -> Val:
        """The next integer, which `real_bits` made from a float."""
        return self.integer().view(FLOAT64).to(dtype)

    def remaining_integers(self) -> Pointer:
        """For a list whose length only `bind` knows."""
        return Pointer(self.text, "%integers", INT64) + self._integers

    def thread_scratch(self, dtype: DTypeLike) -> Pointer:
        """`CpuLaunch.thread_bytes` that only this thread uses, aligned to a cache line."""
        return Pointer(self.text, "%scratch", dtype)

    def note(self, value: Val, lanes: Lanes | None = None, *, masked: bool = False) -> None:
        """Trip the guard if a lane is NaN or Inf; `masked` lets -inf pass. Two instructions."""
        if not (self.guard and value.is_float):
            return
        if masked:
            value = value.at_least(0)
        if isinstance(lanes, Partial):
            value = select(lanes.mask, value, 0)
        # x - x is +0 for a finite x and NaN for any other.
        bits = (value - value).view(f"u{value.dtype.itemsize}")
        if bits.type not in self._noted:
            self._noted[bits.type] = Variable(bits.like(0))
        self._noted[bits.type].value |= bits

    def store_noted(
        self,
        target: Pointer,
        offset: int | Val,
        value: Val,
        lanes: Lanes | None = None,
        *,
        masked: bool = False,
    ) -> None:
        """Store a result and note it as it is in memory, after rounding to a half type."""
        target.store(offset, value, lanes)
        if self.guard and value.is_float:
            self.note(target.rounded(value), lanes, masked=masked)

    def fault(self, detail: Val) -> None:
        """Fail the task once the phase ends; `CpuLaunch.explain` gets the int64 `detail`.

        The tile goes on, so it must itself skip the access that it cannot make.
        """
        Pointer(self.text, "%fault", INT64).atomic_store(detail, "monotonic")
        self._status.value |= FAULTED

    def finish(self) -> str:
        for noted in self._noted.values():
            self._status.value |= (noted.value != 0).any().to(INT64) * TRIPPED
        self.text.do(f"ret {self._status.value.typed}")
        return self.text.module(_PARAMETERS, "i64")


class Spec(Protocol):
    """A frozen dataclass that holds all that its code depends on: its `repr` keys the cache."""

    def emit(self, k: TileCode) -> None: ...


def real_bits(number: float) -> int:
    """A float as one of a phase's integers, for `TileCode.real`."""
    return int(np.float64(number).view(INT64))
