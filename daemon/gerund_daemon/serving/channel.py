"""A link in the trio loop. Sending never waits, so a request is relayed without a task switch."""

import math
import socket
from collections.abc import Sequence
from contextlib import suppress

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Decoder, Fields, Frame
from gerund.wire.link import Link, OpenFile
from gerund_daemon.serving.budget import Budget, Claim

# The slowest, in bytes per second, that a long frame may trickle in.
_SLOWEST_RATE = 1 << 20


class Channel:
    """`write_backlog` must run in a task for as long as the channel is used."""

    def __init__(
        self,
        sock: socket.socket,
        budget: Budget,
        decoder: Decoder | None = None,
        timeout: float = math.inf,
    ) -> None:
        sock.setblocking(False)
        self._link = Link(sock, decoder)
        self._fd = sock.fileno()
        self._claim = Claim(budget)
        self._counts_unsent = True
        self._timeout = timeout
        # How long the peer may leave what it is sent unread.
        self.write_timeout = timeout
        self._frame_started: float | None = None
        self._writer = trio.lowlevel.ParkingLot()
        self._flush_waiters = trio.lowlevel.ParkingLot()
        self.broken = False

    @property
    def unsent_frames(self) -> int:
        return len(self._link.unsent)

    def send(
        self,
        header: Fields,
        buffers: Sequence[Buffer] = (),
        files: Sequence[OpenFile] = (),
        *,
        more: bool = False,
    ) -> None:
        """Frames to a lost peer are dropped; `receive` is what reports the loss.

        `more` promises another frame at once, with which a small one may then leave.
        """
        if self.broken:
            return
        try:
            if more and not files:
                self._link.gather(header, buffers)
            else:
                self._link.send(header, buffers, files)
        except OSError:
            self._break()
        if self._link.unsent or self._claim.size:
            self._settle()

    def count_unsent(self, counted: bool) -> None:
        """Say False while other claims hold the bytes that are being sent."""
        if counted != self._counts_unsent:
            self._counts_unsent = counted
            self._settle()

    async def flushed(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        while self._link.unsent:
            await self._flush_waiters.park()

    async def receive(self) -> list[Frame]:
        """Wait for bytes and return the frames that they complete. A lost peer raises OSError."""
        decoder = self._link.decoder
        if self._frame_started is None:
            await trio.lowlevel.wait_readable(self._fd)
        else:
            allowed = self._timeout + decoder.held_bytes / _SLOWEST_RATE
            deadline = min(self._frame_started + allowed, trio.current_time() + self._timeout)
            with trio.move_on_at(deadline) as wait:
                await trio.lowlevel.wait_readable(self._fd)
            if wait.cancelled_caught:
                raise GerundError(
                    Code.DEADLINE_EXCEEDED,
                    f"a frame was left half sent; io_timeout is {self._timeout:g} s",
                )
        frames = self._link.receive()
        if decoder.mid_frame:
            if frames or self._frame_started is None:
                self._frame_started = trio.current_time()
            self._settle()
        elif self._frame_started is not None:
            self._frame_started = None
            self._settle()
        return frames

    async def write_backlog(self) -> None:
        while True:
            while not self._link.unsent:
                await self._writer.park()
            try:
                with trio.fail_after(self.write_timeout):
                    await trio.lowlevel.wait_writable(self._fd)
                self._link.flush()
            except (OSError, trio.TooSlowError):
                self._break()
            self._settle()

    def close(self) -> None:
        """Call it once no task waits on the channel."""
        self.broken = True
        self._link.close()
        self._link.decoder = Decoder()
        self._settle()

    def _break(self) -> None:
        self.broken = True
        self._link.unsent.clear()
        self._link.unsent_bytes = 0
        with suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def _settle(self) -> None:
        """Bring the budget and the waiting tasks up to date with the link's buffers."""
        unsent = self._link.unsent_bytes if self._counts_unsent else 0
        self._claim.settle(unsent + self._link.decoder.held_bytes)
        (self._writer if self._link.unsent else self._flush_waiters).unpark_all()
