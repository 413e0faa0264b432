"""What a driver and its programs share: code, threads and memory."""

import threading

from gerund.drivers.contract import DriverOptions
from gerund.drivers.cpu import pages
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.kernel import Context
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.packing import PackedConstants
from gerund.drivers.cpu.pool import Pool
from gerund.drivers.cpu.sizes import SizeInterpreter


class CpuResources:
    def __init__(self, machine: Machine, threads: int, options: DriverOptions) -> None:
        self.jit = Jit(machine)
        self.constants = PackedConstants(options.packings)
        self.context = Context(
            self.jit,
            self.constants,
            threads,
            options.guard,
            strassen=options.strassen,
            bfloat16=options.precision == "bf16",
        )
        # Held during a launch, so that nothing is freed under running code.
        self.lock = threading.RLock()
        self.closed = False
        self._move_arena(0)
        self.sizes = SizeInterpreter(self.jit)
        self.pool = Pool(self.jit, threads)

    def reserve(self, arena_bytes: int) -> None:
        if arena_bytes > self.arena.size:
            with self.lock:
                self._move_arena(pages.with_headroom(arena_bytes, self.arena.size))

    def trim(self) -> None:
        with self.lock:
            pages.discard(self.arena)
            self.pool.trim()

    def close(self) -> None:
        with self.lock:
            if not self.closed:
                self.closed = True
                self.pool.close()
                self.jit.close()
                self.constants.clear()
                self._move_arena(0)

    def _move_arena(self, size: int) -> None:
        self.arena = pages.allocate(size)
        self.arena_address = pages.address_of(self.arena)
