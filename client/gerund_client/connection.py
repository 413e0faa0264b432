"""A connection that carries many calls. Nothing here waits; the clients' waiters do."""

import itertools
import os
import socket
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.link import Link, OpenFile
from gerund.wire.messages import check_protocol, error_of, hello, result_of

# Gets no frame, so whoever waits for it only reads for others.
NO_CALL = -1


class Connection:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.pid = os.getpid()
        self.link = Link(_connect(path))
        # Set once the connection is useless.
        self.error: GerundError | None = None
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._inboxes: dict[int, deque[Frame]] = {NO_CALL: deque()}
        # Requests follow without waiting: a daemon that refuses us reads none of them.
        self.send(hello())

    def __del__(self) -> None:
        if hasattr(self, "link"):
            self.link.close()

    def open(
        self, request: Fields, buffers: Sequence[Buffer] = (), files: Sequence[OpenFile] = ()
    ) -> tuple[int, bool]:
        """Start a call, to be ended with `finish`. Returns its id, and whether it went out."""
        with self._lock:
            call_id = request["id"] = next(self._ids)
            self.send(request, buffers, files)
            self._inboxes[call_id] = deque()
            return call_id, self.error is None

    def send(
        self, header: Fields, buffers: Sequence[Buffer] = (), files: Sequence[OpenFile] = ()
    ) -> None:
        with self._lock:
            if self.error:
                return
            try:
                self.link.send(header, buffers, files)
            except OSError:
                self._read_last_words()
            except (TypeError, OverflowError) as error:
                raise GerundError(Code.INVALID_ARGUMENT, f"cannot send that: {error}") from None
            except BaseException:
                self._interrupted()
                raise

    def flush(self) -> None:
        with self._lock:
            try:
                self.link.flush()
            except OSError:
                self._read_last_words()
            except BaseException:
                self._interrupted()
                raise

    def read(self) -> list[int]:
        """Read once, and return the calls that got a frame."""
        calls = []
        with self._lock:
            try:
                for frame in self.link.receive():
                    calls.append(self._deliver(frame))
            except OSError:
                self._lost()
            except GerundError as error:
                self.fail(error)
            except BaseException:
                self._interrupted()
                raise
        return calls

    def take(self, call_id: int) -> Frame | None:
        """The call's next frame, if it has come."""
        if inbox := self._inboxes[call_id]:
            return inbox.popleft()
        if self.error:
            raise GerundError(self.error.code, self.error.message)
        return None

    def finish(self, call_id: int, *, answered: bool) -> None:
        self._inboxes.pop(call_id, None)
        if not answered:
            self.send({"id": call_id, "op": "cancel"})

    def fail(self, error: GerundError) -> None:
        """Wakes whoever waits. The descriptor stays open until nobody can be waiting on it."""
        with self._lock:
            self.error = self.error or GerundError(error.code, error.message)
            self.link.unsent.clear()
            self.link.unsent_bytes = 0
            if self.pid == os.getpid():
                with suppress(OSError):
                    self.link.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.fail(GerundError(Code.CANCELLED, "the client was closed"))

    def _deliver(self, frame: Frame) -> int:
        call_id: int | None = frame.header.get("id")
        if call_id is None:
            raise error_of(frame.header) or GerundError(Code.PROTOCOL_ERROR, "a reply has no id")
        if call_id == 0:
            check_protocol(result_of(frame.header), theirs="daemon", ours="client")
        elif (inbox := self._inboxes.get(call_id)) is not None:
            inbox.append(frame)
        return call_id

    def _read_last_words(self) -> None:
        """The daemon says why before it hangs up."""
        with suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_RD)
        while not self.error:
            self.read()

    def _lost(self) -> None:
        self.fail(GerundError(Code.UNAVAILABLE, f"lost the connection to gerundd at {self.path}"))

    def _interrupted(self) -> None:
        # Ctrl-C between a system call and its bookkeeping leaves the stream out of step.
        self.fail(GerundError(Code.UNAVAILABLE, "the connection to gerundd was interrupted"))


def _connect(path: Path) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)
    try:
        sock.connect(str(path))
    except OSError as error:
        sock.close()
        raise _refusal(path, error) from None
    return sock


def _refusal(path: Path, error: OSError) -> GerundError:
    if isinstance(error, PermissionError):
        return GerundError(Code.PERMISSION_DENIED, f"you may not open gerundd's socket {path}")
    if isinstance(error, BlockingIOError):
        return GerundError(Code.OVERLOADED, f"gerundd at {path} is not accepting connections")
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return GerundError(
            Code.UNAVAILABLE,
            f"no daemon is listening at {path}; start gerundd, "
            "or name its socket with --socket or GERUND_SOCKET",
        )
    return GerundError(Code.UNAVAILABLE, f"cannot connect to gerundd at {path}: {error}")
