"""Passes what a worker prints to the log, so that no worker waits for the log's reader."""

import json
import os
from contextlib import suppress

import structlog
import trio

# Small, so that a worker that floods its output holds up the loop only briefly at a time.
_READ_SIZE = 4096
_LONGEST_LINE = 1 << 16
# What a pipe holds. More could only come from a process that outlived the worker.
_LAST_WORDS = 1 << 16

log = structlog.get_logger()


class WorkerOutput:
    """Owns the reading end of the pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        # Empty while the worker is a spare.
        self.model = ""
        self._unfinished = b""

    async def relay(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._descriptor)
            if not self._read(_READ_SIZE):
                return

    def close(self) -> None:
        """Once the worker has ended and `relay` has stopped."""
        with suppress(BlockingIOError):
            self._read(_LAST_WORDS)
        os.close(self._descriptor)
        self._log(self._unfinished)

    def _read(self, size: int) -> bool:
        data = os.read(self._descriptor, size)
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        for line in lines:
            self._log(line)
        return bool(data)

    def _log(self, line: bytes) -> None:
        if not (text := line.decode(errors="backslashreplace").rstrip()):
            return
        match _parsed(text):
            case {"event": "device_lost", "cause": cause}:
                log.error("device_lost", model=self.model, cause=cause)
            case {"event": "worker_internal_error", "exception": trace}:
                log.error("worker_internal_error", model=self.model, exception=trace)
            case _:
                log.error("worker_output", model=self.model, text=text)


def _parsed(text: str) -> object:
    """The worker's own events are JSON. A crash report or a library's warning is plain text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
