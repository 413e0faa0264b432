"""Native threads that run the scheduler and never hold the GIL."""

import ctypes
import os
import signal
from collections.abc import Callable

import numpy as np

from gerund.drivers.cpu import pages, scheduler
from gerund.drivers.cpu.jit import Jit
from gerund.drivers.cpu.machine import Machine
from gerund.drivers.cpu.scheduler import LINE, Shared
from gerund.errors import Code, GerundError
from gerund.graph import Array

_FAULT_SIGNALS = frozenset({signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL})
_PAGE = 4096


class Pool:
    """The thread that calls `replay` counts as one of `threads`. The owner must call `close`."""

    def __init__(self, jit: Jit, threads: int) -> None:
        self._jit = jit
        self._libc = ctypes.CDLL(None)
        self._process = os.getpid()
        self._workers: list[ctypes.c_void_p] = []
        self._scratch: Array | None = None
        self._scratch_stride = 0
        self._shared = pages.allocate(8 * (Shared.SHARES + threads * LINE)).view(np.int64)
        self._shared[Shared.THREADS] = self._threads = threads
        self.address = pages.address_of(self._shared)
        # Takes `address`, then what `scheduler.write_replay` lists.
        self.replay = self._callable(scheduler.write_replay, 7)
        if threads > 1:
            self._stop = self._callable(scheduler.write_stop, 1)
            self._start_workers()

    @property
    def fault_detail(self) -> int:
        return int(self._shared[Shared.FAULT_DETAIL])

    def reserve_scratch(self, thread_bytes: int) -> None:
        """Only between launches."""
        if thread_bytes > self._scratch_stride:
            stride = pages.with_headroom(thread_bytes + -thread_bytes % _PAGE, self._scratch_stride)
            self._scratch = pages.allocate(stride * self._threads)
            self._shared[Shared.SCRATCH] = pages.address_of(self._scratch)
            self._shared[Shared.SCRATCH_STRIDE] = self._scratch_stride = stride

    def trim(self) -> None:
        """Only between launches."""
        if self._scratch is not None:
            pages.discard(self._scratch)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        # A forked child has no workers to wait for.
        if workers and os.getpid() == self._process:
            self._stop(self.address)
            for worker in workers:
                self._libc.pthread_join(worker, None)
        self._scratch = None

    def _load(self, write: Callable[[Machine], str]) -> int:
        name = f"{write.__module__} {write.__name__}"
        return self._jit.function(name, lambda: write(self._jit.machine))

    def _callable(self, write: Callable[[Machine], str], arguments: int) -> Callable[..., int]:
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * arguments)(self._load(write))

    def _start_workers(self) -> None:
        routine = ctypes.c_void_p(self._load(scheduler.write_worker))
        shared = ctypes.c_void_p(self.address)
        # Workers inherit this mask, so that signals go to threads that Python can act on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULT_SIGNALS)
        try:
            for _ in range(self._threads - 1):
                worker = ctypes.c_void_p()
                if error := self._libc.pthread_create(ctypes.byref(worker), None, routine, shared):
                    self.close()
                    raise GerundError(
                        Code.RESOURCE_EXHAUSTED,
                        f"cannot start {self._threads} threads: {os.strerror(error)}",
                    )
                self._workers.append(worker)
                self._libc.pthread_setname_np(worker, b"gerund-cpu")
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
