"""Compiles many functions on several cores. llvmlite lets one thread of a process into LLVM.

Run as a program, this is a helper: it reads a pickled `Machine`, and answers each pickled
(symbol, source) that follows with its object code.
"""

import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from gerund.drivers.cpu.backend import Backend
from gerund.drivers.cpu.machine import Machine

# Compiling this many lines takes about twice as long as starting a helper.
LINES_PER_PROCESS = 4000


def compile_all(machine: Machine, sources: Mapping[str, str], processes: int) -> dict[str, bytes]:
    """The object code of each symbol's source. Whatever a helper fails at is compiled here."""
    waiting = deque(sorted(sources.items(), key=lambda item: -len(item[1])))
    lines = sum(source.count("\n") for source in sources.values())
    codes: dict[str, bytes] = {}
    backend = Backend(machine)
    with ExitStack() as helpers:
        for _ in range(min(processes, len(waiting), lines // LINES_PER_PROCESS) - 1):
            thread = threading.Thread(target=_feed_helper, args=(machine, waiting, codes))
            thread.start()
            helpers.callback(thread.join)
        helpers.callback(waiting.clear)
        while job := _next_job(waiting):
            codes[job[0]] = backend.object_code(job[1], job[0])
    for symbol in sources.keys() - codes.keys():
        codes[symbol] = backend.object_code(sources[symbol], symbol)
    return codes


def _next_job(waiting: deque[tuple[str, str]]) -> tuple[str, str] | None:
    try:
        return waiting.popleft()
    except IndexError:
        return None


def _feed_helper(
    machine: Machine, waiting: deque[tuple[str, str]], codes: dict[str, bytes]
) -> None:
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with (
        suppress(OSError, EOFError, pickle.UnpicklingError),
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as helper,
    ):
        assert helper.stdin and helper.stdout
        pickle.dump(machine, helper.stdin)
        while job := _next_job(waiting):
            pickle.dump(job, helper.stdin)
            helper.stdin.flush()
            codes[job[0]] = pickle.load(helper.stdout)


def _help() -> None:
    with suppress(EOFError):
        backend = Backend(pickle.load(sys.stdin.buffer))
        while True:
            symbol, source = pickle.load(sys.stdin.buffer)
            pickle.dump(backend.object_code(source, symbol), sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _help()
