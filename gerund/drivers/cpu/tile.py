"""The native function that computes one tile: its scratch memory, its guard and its faults."""

from numpy.typing import DTypeLike

from gerund.drivers.cpu.dsl import Code, Lanes, Partial, Pointer, Val, Variable, select
from gerund.drivers.cpu.machine import Machine
from gerund.graph.dtypes import INT64

# Bits of the status that a tile returns.
TRIPPED = 1
FAULTED = 2
# The detail of a fault that is the kernel's own: see `TileCode.require_length`.
WRONG_LENGTH = -(1 << 63) + 0x1E57

_PARAMETERS = (
    "ptr noalias readonly %pointers, ptr noalias readonly %integers, "
    "i64 %tile, i64 %previous, ptr %scratch, ptr %fault"
)


class TileCode(Code):
    """What a spec's `emit` writes with."""

    def __init__(self, machine: Machine, guard: bool) -> None:
        super().__init__(machine)
        self.guard = guard
        self.tile = Val(self.text, "%tile", INT64)
        # The tile of this phase that the same thread ran last, or -1. What that tile left in
        # the thread's scratch memory is still there.
        self.previous_tile = Val(self.text, "%previous", INT64)
        self._status = self.variable(0)
        self._noted: dict[str, Variable] = {}

    def part(self, count: Val, per_tile: Val) -> tuple[Val, Val]:
        """The start and stop of this tile's items, of `count` that `Context.split` shared out."""
        start = self.tile * per_tile
        return start, (start + per_tile).at_most(count)

    def thread_scratch(self, dtype: DTypeLike) -> Pointer:
        """`CpuLaunch.thread_bytes` that only this thread uses, aligned to a cache line."""
        return Pointer(self.text, "%scratch", dtype)

    def run_first(self, function: Val) -> None:
        """Let the function at this `Function.address` do its part of the tile.

        It gets this one's arguments, so it must take the same record. Code that many kernels have
        in common is thus compiled once.
        """
        arguments = [("ptr", "%pointers"), ("ptr", "%integers"), ("i64", "%tile")]
        arguments += [("i64", "%previous"), ("ptr", "%scratch"), ("ptr", "%fault")]
        status = self.text.call("i64", Pointer.at(function, INT64).name, arguments)
        self._status.value |= Val(self.text, status, INT64)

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

    def require_length(self, length: Val, expected: int) -> None:
        """End the tile with a fault if `bind` filled a list with another number of items."""
        with self.when(length != expected, likely=False):
            self.fault(self.constant(WRONG_LENGTH))
            self.text.do(f"ret i64 {FAULTED}\n{self.text.fresh()}:")

    def finish(self) -> str:
        for noted in self._noted.values():
            self._status.value |= (noted.value != 0).any().to(INT64) * TRIPPED
        self.text.do(f"ret {self._status.value.typed}")
        return self.text.module(_PARAMETERS, "i64")
