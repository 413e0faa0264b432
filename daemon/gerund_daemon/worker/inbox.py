"""The daemon's frames in order, and a look ahead for word that the current run is unwanted."""

import select
import time
from collections import deque
from typing import Self

from gerund.errors import Code, GerundError
from gerund.wire.codec import Frame
from gerund.wire.link import Link

# Seconds between looks, so that a tight loop pays for few system calls.
_LOOK_EVERY = 0.01


class Inbox:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._frames: deque[Frame] = deque()
        self._poller = select.poll()
        self._poller.register(link.socket, select.POLLIN)
        self._next_look = 0.0
        self.taken = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        while not self._frames:
            # Blocked in `recv`, we would also be woken each time that the daemon reads a reply.
            self._poller.poll()
            self._frames += self._link.receive()
        self.taken += 1
        return self._frames.popleft()

    def wait(self, deadline: float) -> bool:
        """Whether a frame is there before that time on the clock of `time.monotonic`."""
        while (left := deadline - time.monotonic()) > 0 and not self._frames:
            if self._poller.poll(left * 1000):
                self._frames += self._link.receive()
        return left > 0

    def count_arrived(self) -> int:
        """How many frames can be taken without waiting."""
        if self._poller.poll(0):
            self._frames += self._link.receive()
        return len(self._frames)

    def check_wanted(self) -> None:
        """Raise if nobody waits for the run. An `abandon` never overtakes the next request."""
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY
        if self.count_arrived() and any(frame.header["op"] == "abandon" for frame in self._frames):
            raise GerundError(Code.CANCELLED, "nobody waits for this run any more")
