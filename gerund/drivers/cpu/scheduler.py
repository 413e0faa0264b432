"""The native code that replays a table of phases on the caller and a pool of workers.

Each thread has a share: one word that holds a range of tiles. Its owner claims from the front
and others from the back, each with one atomic addition. A phase ends when all its tiles are
reported done, so a thread that has claimed a tile, and only such a thread, may read the phase's
description; one that sleeps or is descheduled without a tile delays nobody.
"""

import time
from collections.abc import Callable, Iterator
from enum import IntEnum

import numpy as np

from gerund.drivers.cpu.dsl import Code, Pointer, Val, Variable, select
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.tile import FAULTED, TRIPPED
from gerund.graph.dtypes import FLOAT64, INT32, INT64

# Words between things that different threads write. Cores fetch cache lines in pairs.
LINE = 16


class Shared(IntEnum):
    """Positions in the int64 array that a pool's threads share."""

    THREADS = 0
    STOP = 1
    STARTED = 2
    # The phase being run, and the scratch memory of all threads.
    FUNCTION = LINE
    POINTERS = LINE + 1
    INTEGERS = LINE + 2
    SCRATCH = LINE + 3
    SCRATCH_STRIDE = LINE + 4
    # What its tiles report.
    PENDING = 2 * LINE
    STATUS = 2 * LINE + 1
    CALLER_ASLEEP = 2 * LINE + 2
    FAULT_DETAIL = 2 * LINE + 3
    WORKERS_ASLEEP = 3 * LINE
    SHARES = 4 * LINE


class Column(IntEnum):
    """Of a phase's row in a table. Then come a (base, offset) pair per pointer, and integers."""

    LENGTH = 0
    TASK = 1
    FUNCTION = 2
    TILES = 3
    POINTER_COUNT = 4
    POINTERS = 5


# After this long, an idle worker lets others have its core between looks; then it sleeps.
_POLITE_NS = 5_000
_SPIN_NS = 100_000
_LOOKS_PER_CLOCK = 16

_FUTEX_WAIT, _FUTEX_WAKE = 128, 129


class _Scheduler(Code):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self.shared = Pointer(self.text, "%shared", INT64)
        self.threads = self.shared[Shared.THREADS]

    def share(self, thread: int | Val) -> Pointer:
        return self.shared + (thread * LINE + Shared.SHARES)

    def has_tiles(self, thread: Val) -> Val:
        word = self.share(thread).atomic_load()
        return (word & 0xFFFFFFFF) < (word >> 32)

    def nanoseconds(self) -> Val:
        now = self.stack(INT64, 2)
        clock = self.constant(time.CLOCK_MONOTONIC, INT32)
        self.call("clock_gettime", INT32, 1, clock, now.address)
        return now[0] * 1_000_000_000 + now[1]

    def futex(self, flag: Pointer, operation: int, value: int) -> None:
        number = 202 if self.machine.is_x86 else 98
        arguments: list[int | Val] = [number, flag.address, operation, value, 0]
        self.call("syscall", INT64, 1, *map(self.index, arguments))

    def wait(self, ready: Callable[[], Val], asleep: Shared) -> None:
        """Spin, then sleep once. It may end early, so call it in a loop."""
        start = self.nanoseconds()
        waited, looks = self.variable(0), self.variable(0)
        with self.loop(lambda: ~ready() & (waited.value < _SPIN_NS)):
            self.pause()
            looks.value += 1
            with self.when(looks.value % _LOOKS_PER_CLOCK == 0):
                waited.value = self.nanoseconds() - start
                # Yielding can cost a whole time slice, which the run would then wait for.
                if asleep is not Shared.CALLER_ASLEEP:
                    with self.when(waited.value > _POLITE_NS):
                        self.call("sched_yield", INT32, 1)
        with self.when(waited.value >= _SPIN_NS):
            # The waker publishes and then reads the flag, so one of the two sees the other.
            flag = (self.shared + asleep).view(INT32)
            flag.atomic_store(1)
            with self.when(~ready()):
                self.futex(flag, _FUTEX_WAIT, 1)

    def wake(self, asleep: Shared) -> None:
        self.text.do("fence seq_cst")
        flag = (self.shared + asleep).view(INT32)
        with self.when(flag.atomic_load() != 0, likely=False):
            flag.atomic_store(0)
            self.futex(flag, _FUTEX_WAKE, np.iinfo(np.int32).max)

    def run_tile(self, phase: list[Val], tile: Val, previous: Val, thread: Val) -> Val:
        """`phase` is the function with the addresses of its pointers and integers."""
        function, pointers, integers = (Pointer.at(word, INT64).name for word in phase)
        scratch = self.shared[Shared.SCRATCH] + thread * self.shared[Shared.SCRATCH_STRIDE]
        arguments = [
            ("ptr", pointers),
            ("ptr", integers),
            ("i64", tile.name),
            ("i64", previous.name),
            ("ptr", Pointer.at(scratch, INT64).name),
            ("ptr", (self.shared + Shared.FAULT_DETAIL).name),
        ]
        return Val(self.text, self.text.call("i64", function, arguments), INT64)

    def claims(self, thread: Val) -> Iterator[Val]:
        for distance in self.range(self.threads):
            is_own = distance == 0
            owner = thread + distance
            owner = select(owner < self.threads, owner, owner - self.threads)
            with self.loop(lambda owner=owner: self.has_tiles(owner)):  # type: ignore[misc]
                word = self.share(owner).atomic("add", select(is_own, 1, self.constant(-1 << 32)))
                front, back = word & 0xFFFFFFFF, word >> 32
                with self.when(front < back):
                    yield select(is_own, front, back - 1)

    def work(self, thread: Val) -> None:
        """Run tiles until none is left. Reporting them only then keeps all in one phase."""
        done, status, previous = self.variable(0), self.variable(0), self.variable(-1)
        for tile in self.claims(thread):
            phase = [self.shared[at] for at in (Shared.FUNCTION, Shared.POINTERS, Shared.INTEGERS)]
            status.value |= self.run_tile(phase, tile, previous.value, thread)
            previous.value = tile
            done.value += 1
        with self.when(status.value != 0, likely=False):
            (self.shared + Shared.STATUS).atomic("or", status.value)
        with self.when(done.value > 0):
            pending = (self.shared + Shared.PENDING).atomic("sub", done.value)
            with self.when((pending == done.value) & (thread > 0)):
                self.wake(Shared.CALLER_ASLEEP)

    def run_parallel(self, phase: list[Val], tiles: Val, status: Variable) -> None:
        for at, word in zip(
            (Shared.FUNCTION, Shared.POINTERS, Shared.INTEGERS), phase, strict=True
        ):
            self.shared[at] = word
        pending = self.shared + Shared.PENDING
        pending.atomic_store(tiles, "monotonic")
        for thread in self.range(self.threads):
            front, back = ((tiles * t).ceil_div(self.threads) for t in (thread, thread + 1))
            self.share(thread).atomic_store(back << 32 | front, "release")
        self.wake(Shared.WORKERS_ASLEEP)
        self.work(self.constant(0))
        with self.loop(lambda: pending.atomic_load() > 0):
            self.wait(lambda: pending.atomic_load() == 0, Shared.CALLER_ASLEEP)
        with self.when(self.shared[Shared.CALLER_ASLEEP] != 0, likely=False):
            (self.shared + Shared.CALLER_ASLEEP).view(INT32).atomic_store(0)
        status.value = self.shared[Shared.STATUS]
        self.shared[Shared.STATUS] = 0


def write_worker(machine: Machine) -> str:
    """A thread's start routine."""
    k = _Scheduler(machine)
    thread = (k.shared + Shared.STARTED).atomic("add", 1) + 1
    stop = k.shared + Shared.STOP
    with k.loop(lambda: stop.atomic_load() == 0):
        k.work(thread)
        k.wait(lambda: k.has_tiles(thread) | (stop.atomic_load() != 0), Shared.WORKERS_ASLEEP)
    # This thread may have raised the flag again just as another was going to sleep on it.
    k.wake(Shared.WORKERS_ASLEEP)
    k.text.do("ret i64 0")
    return k.text.module("ptr %shared", "i64")


def write_stop(machine: Machine) -> str:
    k = _Scheduler(machine)
    (k.shared + Shared.STOP).atomic_store(1)
    k.wake(Shared.WORKERS_ASLEEP)
    k.text.do("ret i64 0")
    return k.text.module("ptr %shared", "i64")


def write_replay(machine: Machine) -> str:
    """Runs the rows from `start` to `end`, whose pointers count from `bases`.

    `pointers` is room for one phase's. Returns how many task positions it wrote to `tripped`,
    or, after a fault, -1 minus the task's position. `seconds` may be null.
    """
    k = _Scheduler(machine)
    names = ("start", "end", "bases", "pointers", "tripped", "seconds")
    start, end, bases, pointers, tripped, seconds = (Pointer(k.text, f"%{n}", INT64) for n in names)
    times, is_timed = seconds.view(FLOAT64), seconds.address != 0
    at, result = k.variable(start.address), k.variable(0)
    last_task, last_tripped = k.variable(-1), k.variable(-1)
    with k.loop(lambda: (at.value < end.address) & (result.value >= 0)):
        row = Pointer.at(at.value, INT64)
        task, tiles, count = row[Column.TASK], row[Column.TILES], row[Column.POINTER_COUNT]
        at.value += row[Column.LENGTH] * INT64.itemsize
        with k.when(is_timed & (task != last_task.value), likely=False):
            times[2 * task] = k.nanoseconds().to(FLOAT64) / 1e9
        last_task.value = task

        pairs = row + Column.POINTERS
        for i in k.range(count):
            pointers[i] = bases[pairs[2 * i]] + pairs[2 * i + 1]
        phase = [row[Column.FUNCTION], pointers.address, (pairs + 2 * count).address]
        status = k.variable(0)
        with k.when((tiles > 1) & (k.threads > 1)):
            k.run_parallel(phase, tiles, status)
        with k.otherwise():
            for tile in k.range(tiles):
                status.value |= k.run_tile(phase, tile, tile - 1, k.constant(0))

        with k.when(is_timed, likely=False):
            times[2 * task + 1] = k.nanoseconds().to(FLOAT64) / 1e9
        with k.when((status.value & TRIPPED != 0) & (task != last_tripped.value), likely=False):
            tripped[result.value] = task
            last_tripped.value = task
            result.value += 1
        with k.when(status.value & FAULTED != 0, likely=False):
            result.value = -1 - task
    k.text.do(f"ret {result.value.typed}")
    return k.text.module(", ".join(f"ptr %{name}" for name in ("shared", *names)), "i64")
