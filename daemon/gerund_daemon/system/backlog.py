"""A stream whose writers never wait: a thread takes their text to a descriptor."""

import io
import os
import select
import threading
from collections.abc import Callable

_MOST_BYTES = 1 << 20
_WRITE_BYTES = 1 << 16
# Seconds that closing waits for a reader that takes nothing.
_PATIENCE = 2.0


class Backlog(io.TextIOBase):
    """Lines that find it full or cannot be written give way to a `notice` of their number."""

    def __init__(self, descriptor: int, notice: Callable[[int], str]) -> None:
        self._descriptor, self._notice = descriptor, notice
        self._changed = threading.Condition()
        self._waiting = bytearray()
        self._dropped = 0
        self._written = 0
        self._closing = False
        # O_NONBLOCK would spare the thread, but files ignore it and whoever shares stderr gets it.
        self._thread = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._descriptor

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._changed:
            if len(self._waiting) < _MOST_BYTES:
                self._waiting += data
                self._changed.notify()
            else:
                self._dropped += data.count(b"\n")
        return len(text)

    def close(self) -> None:
        """Returns when all is written, or when the reader has stalled."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        before = -1
        while self._thread.is_alive() and before < self._written:
            before = self._written
            self._thread.join(_PATIENCE)
        super().close()

    def _keep_writing(self) -> None:
        lost = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closing)
                lines, self._waiting = self._waiting, bytearray()
                dropped, self._dropped = self._dropped, 0
            if not lines:
                return
            lost += self._write_out(lines).count(b"\n") + dropped
            if lost and not self._write_out(bytearray(self._notice(lost).encode())):
                lost = 0

    def _write_out(self, data: bytearray) -> bytearray:
        """What is left over, as on a full disk or a closed terminal."""
        while data:
            try:
                count = os.write(self._descriptor, data[:_WRITE_BYTES])
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                break
            else:
                self._written += count
                del data[:count]
        return data
