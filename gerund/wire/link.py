"""Frames and open files over a Unix socket. The owner decides how to wait."""

import os
import socket
from array import array
from collections import deque
from collections.abc import Sequence

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Decoder, Encoder, Fields, Frame

MAX_FILES = 2

_READ_SIZE = 1 << 16
_CONTROL_SIZE = socket.CMSG_SPACE(4 * MAX_FILES)
_MAX_PIECES = 512  # Below the kernel's IOV_MAX.
# Plain ints: arithmetic on flag enums is slow.
_RECEIVE_FLAGS = int(socket.MSG_CMSG_CLOEXEC)
_SEND_FLAGS = int(socket.MSG_NOSIGNAL)


class OpenFile:
    """A descriptor that is closed when the last queue or request lets go of it."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: object = os.close) -> None:
        # Bound early, because module globals may be gone when the interpreter exits.
        close(self.fd)  # type: ignore[operator]


class Link:
    """One end of a connection. On a non-blocking socket no method waits.

    A lost peer raises OSError.
    """

    def __init__(self, sock: socket.socket, decoder: Decoder | None = None) -> None:
        self.socket = sock
        self.decoder = decoder or Decoder()
        self.unsent: deque[tuple[list[Buffer], Sequence[OpenFile]]] = deque()
        self.unsent_bytes = 0
        self._encode = Encoder().encode
        self._files: list[OpenFile] = []
        self._gathered = bytearray()

    def send(
        self, header: Fields, buffers: Sequence[Buffer] = (), files: Sequence[OpenFile] = ()
    ) -> None:
        """Queue a frame and write what fits. `buffers` must not change while it is `unsent`."""
        size = sum(map(len, buffers))
        start = self._encode({**header, "files": len(files)} if files else header, size)
        pieces, size = [start, *buffers], len(start) + size
        if self._gathered and files:
            # Files travel with the first byte of a write.
            self.send_gathered()
        elif self._gathered:
            pieces, size = [self._gathered, *pieces], len(self._gathered) + size
            self._gathered = bytearray()
        self._write(pieces, size, files)

    def gather(self, header: Fields, buffers: Sequence[Buffer] = ()) -> None:
        """As `send`, but a small frame waits for the next `send`, so that the peer wakes once."""
        size = sum(map(len, buffers))
        if len(self._gathered) + size >= _READ_SIZE:
            self.send(header, buffers)
        else:
            self._gathered += b"".join([self._encode(header, size), *buffers])

    def send_gathered(self) -> None:
        if self._gathered:
            gathered, self._gathered = self._gathered, bytearray()
            self._write([gathered], len(gathered), ())

    def _write(self, pieces: list[Buffer], size: int, files: Sequence[OpenFile]) -> None:
        if not (self.unsent or files) and size <= _READ_SIZE:
            try:
                sent = self.socket.send(b"".join(pieces), _SEND_FLAGS)
            except BlockingIOError:
                sent = 0
            if sent == size:
                return
            pieces, size = _after(pieces, sent), size - sent
        self.unsent.append((pieces, files))
        self.unsent_bytes += size
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            pieces, files = self.unsent[0]
            control = []
            if files:
                numbers = array("i", [file.fd for file in files])
                control = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)]
            try:
                sent = self.socket.sendmsg(pieces[:_MAX_PIECES], control, _SEND_FLAGS)
            except BlockingIOError:
                return
            self.unsent_bytes -= sent
            if self.unsent_bytes and (rest := _after(pieces, sent)):
                self.unsent[0] = (rest, ())
            else:
                self.unsent.popleft()

    def receive(self) -> list[Frame]:
        """Read once, and return the frames that this completes."""
        decoder = self.decoder
        try:
            if decoder.gap is not None:
                count = self.socket.recv_into(decoder.gap)
                frames = decoder.filled(count)
            else:
                data, control, _, _ = self.socket.recvmsg(_READ_SIZE, _CONTROL_SIZE, _RECEIVE_FLAGS)
                for _, _, numbers in control:
                    self._files += map(OpenFile, array("i", numbers))
                count = len(data)
                frames = decoder.feed(data)
        except BlockingIOError:
            return []
        if not count:
            raise ConnectionResetError("the peer closed the connection")
        for frame in frames:
            if frame.header.get("files") is not None:
                self._attach_files(frame)
        if len(self._files) > MAX_FILES:
            message = f"{len(self._files)} file descriptors came that no frame announced"
            raise GerundError(Code.PROTOCOL_ERROR, message)
        return frames

    def close(self) -> None:
        self.socket.close()
        self.unsent.clear()
        self.unsent_bytes = 0
        self._files.clear()
        self._gathered.clear()

    def _attach_files(self, frame: Frame) -> None:
        count = frame.header["files"]
        if type(count) is not int or not 0 <= count <= min(len(self._files), MAX_FILES):
            counts = f"it names {count!r:.20}, and {len(self._files)} came"
            message = f"a frame announced descriptors that never came: {counts}"
            raise GerundError(Code.PROTOCOL_ERROR, message)
        frame.files = self._files[:count]
        del self._files[:count]


def _after(pieces: list[Buffer], count: int) -> list[Buffer]:
    for index, piece in enumerate(pieces):
        if count < len(piece):
            return [memoryview(piece)[count:], *pieces[index + 1 :]]
        count -= len(piece)
    return []
