"""An operation is a generator of the actions below, so that both clients run the same logic."""

import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from gerund.errors import Code, GerundError
from gerund.wire.address import find_socket
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.link import OpenFile
from gerund.wire.messages import result_of
from gerund_client.connection import Connection

T = TypeVar("T")

# The daemon enforces a request's time-out; past this much more, it is the daemon that is stuck.
GRACE_SECONDS = 1.0


@dataclass(slots=True)
class Receive:
    """Send what is unsent, then give the call's next frame, or None after `timeout` seconds."""

    connection: Connection
    call_id: int
    timeout: float = math.inf


# A callable is slow work, whose result is given back.
Action: TypeAlias = Receive | Callable[[], object]
Operation: TypeAlias = Generator[Action, Any, T]


def seconds_to_wait(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if math.isnan(timeout):
        raise GerundError(Code.INVALID_ARGUMENT, "timeout must be a number of seconds, not nan")
    return max(timeout, 0)


class Endpoint:
    """A daemon's address and the connection to it, made again whenever it is lost."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._path = None if path is None else Path(path)
        self._connection: Connection | None = None
        self._lock = threading.Lock()

    @property
    def path(self) -> Path:
        return self._path or find_socket()

    def open(
        self, request: Fields, buffers: Sequence[Buffer] = (), files: Sequence[OpenFile] = ()
    ) -> tuple[Connection, int]:
        stale = self._connection
        if stale and not stale.error and stale.pid == os.getpid():
            call_id, sent = stale.open(request, buffers, files)
            # A request that failed to go out cannot have run, so sending it again is safe.
            if sent:
                return stale, call_id
        with self._lock:
            if self._connection is None or self._connection is stale:
                self._connection = Connection(self.path)
                # Stay with this daemon through its restarts.
                self._path = self._connection.path
            connection = self._connection
        return connection, connection.open(request, buffers, files)[0]

    def call(
        self,
        request: Fields,
        buffers: Sequence[Buffer] = (),
        files: Sequence[OpenFile] = (),
        timeout: float = math.inf,
    ) -> Operation[Frame]:
        """One request and its successful reply."""
        connection, call_id = self.open(request, buffers, files)
        answered = False
        try:
            frame: Frame | None = yield Receive(connection, call_id, timeout)
            answered = frame is not None
        finally:
            connection.finish(call_id, answered=answered)
        if frame is None:
            raise GerundError(
                Code.DEADLINE_EXCEEDED,
                f"gerundd at {connection.path} did not answer within the time-out",
            )
        result_of(frame.header)
        return frame

    def ask(self, op: str, timeout: float | None = None, **fields: object) -> Operation[Fields]:
        frame = yield from self.call({"op": op, **fields}, timeout=seconds_to_wait(timeout))
        return result_of(frame.header)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()


class Streamed:
    """A call with a connection to itself, so that a slow reader holds up nothing else."""

    def __init__(self, path: Path, request: Fields) -> None:
        self._connection = Connection(path)
        self._call_id, _ = self._connection.open(request)

    def get(self, timeout: float = math.inf) -> Operation[Frame | None]:
        frame: Frame | None = yield Receive(self._connection, self._call_id, timeout)
        if frame and "item" not in frame.header:
            self.close()
            result_of(frame.header)
        return frame

    def close(self) -> None:
        self._connection.close()
