"""Compiles many functions on several cores. llvmlite lets one thread of a process into LLVM.

Run as a program, this is a helper: it reads a pickled `Machine`, and answers each pickled
(symbol, source) that follows with its object code.
"""

import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from queue import Empty, PriorityQueue

from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.machine import Machine

# Compiling this many lines takes about twice as long as starting a helper.
LINES_PER_PROCESS = 4000

# Jobs are (negated length, symbol, source), so the longest comes first and this one last.
_NO_MORE = (1, "", "")


class CompileFarm:
    """Helpers start on the sources while more are added. It must be closed."""

    def __init__(self, machine: Machine, processes: int) -> None:
        self._machine, self._processes = machine, processes
        self._sources: dict[str, str] = {}
        self._codes: dict[str, bytes] = {}
        self._waiting: PriorityQueue[tuple[int, str, str]] = PriorityQueue()
        self._feeders: list[threading.Thread] = []
        self._lines = 0

    def add(self, symbol: str, source: str) -> None:
        if symbol in self._sources:
            return
        self._sources[symbol] = source
        self._waiting.put((-len(source), symbol, source))
        self._lines += source.count("\n")
        helpers = min(self._processes - 1, len(self._sources) - 1, self._lines // LINES_PER_PROCESS)
        while len(self._feeders) < helpers:
            feeder = threading.Thread(target=self._feed_helper)
            feeder.start()
            self._feeders.append(feeder)

    def finish(self) -> dict[str, bytes]:
        """The object code of each symbol. Whatever a helper fails at is compiled here."""
        backend = Backend(self._machine)
        with suppress(Empty):
            while True:
                _, symbol, source = self._waiting.get_nowait()
                self._codes[symbol] = backend.object_code(source, symbol)
        self.close()
        for symbol in self._sources.keys() - self._codes.keys():
            self._codes[symbol] = backend.object_code(self._sources[symbol], symbol)
        return self._codes

    def close(self) -> None:
        """Drops what has not been started, and waits for the helpers to end."""
        with suppress(Empty):
            while True:
                self._waiting.get_nowait()
        for _ in self._feeders:
            self._waiting.put(_NO_MORE)
        while self._feeders:
            self._feeders.pop().join()

    def _feed_helper(self) -> None:
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        with (
            suppress(OSError, EOFError, pickle.UnpicklingError),
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as helper,
        ):
            assert helper.stdin and helper.stdout
            pickle.dump(self._machine, helper.stdin)
            while (job := self._waiting.get()) != _NO_MORE:
                pickle.dump(job[1:], helper.stdin)
                helper.stdin.flush()
                self._codes[job[1]] = pickle.load(helper.stdout)


def _help() -> None:
    with suppress(EOFError):
        backend = Backend(pickle.load(sys.stdin.buffer))
        while True:
            symbol, source = pickle.load(sys.stdin.buffer)
            pickle.dump(backend.object_code(source, symbol), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
