"""Runs an operation by blocking the calling thread."""

import math
import select
import threading
import time
from typing import TypeVar

from gerund.wire.codec import Frame
from gerund_client.connection import Connection
from gerund_client.operations import Operation, Receive

T = TypeVar("T")

_LONGEST_WAIT = 3600.0
# Seconds after which a thread that cannot send looks whether the reading thread has left.
_READER_CHECK = 0.01


class BlockingRunner:
    """Threads may share it: one of those that wait on a connection reads for them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._has_read = threading.Condition(self._lock)
        self._being_read: set[Connection] = set()
        self._followers = 0

    def run(self, operation: Operation[T]) -> T:
        value: object = None
        try:
            while True:
                action = operation.send(value)
                value = self._receive(action) if isinstance(action, Receive) else action()
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            operation.close()

    def _receive(self, action: Receive) -> Frame | None:
        connection, call_id = action.connection, action.call_id
        deadline = time.monotonic() + action.timeout
        if connection.link.unsent and not self._send(connection, deadline):
            return None
        while True:
            with self._lock:
                if frame := connection.take(call_id):
                    return frame
                if connection in self._being_read:
                    if not self._follow(deadline):
                        return None
                    continue
                self._being_read.add(connection)
            try:
                if not _poll(connection, select.POLLIN, deadline):
                    return None
                connection.read()
            finally:
                self._stop_reading(connection)
            # Replies to others, or one that trickles in, keep the socket readable.
            if time.monotonic() >= deadline:
                return connection.take(call_id)

    def _send(self, connection: Connection, deadline: float) -> bool:
        """Reads meanwhile: the daemon takes no more from a client that leaves replies unread."""
        while connection.link.unsent:
            with self._lock:
                has_reader = connection in self._being_read
                self._being_read.add(connection)
            if has_reader:
                _poll(connection, select.POLLOUT, time.monotonic() + _READER_CHECK)
            else:
                try:
                    _poll(connection, select.POLLOUT | select.POLLIN, deadline)
                    connection.read()
                finally:
                    self._stop_reading(connection)
            connection.flush()
            if connection.link.unsent and time.monotonic() >= deadline:
                return False
        return True

    def _stop_reading(self, connection: Connection) -> None:
        with self._lock:
            self._being_read.remove(connection)
            if self._followers:
                self._has_read.notify_all()

    def _follow(self, deadline: float) -> bool:
        left = deadline - time.monotonic()
        self._followers += 1
        try:
            self._has_read.wait(max(min(left, _LONGEST_WAIT), 0))
        finally:
            self._followers -= 1
        return left > 0


def _poll(connection: Connection, event: int, deadline: float) -> bool:
    poller = select.poll()
    poller.register(connection.link.socket, event)
    if deadline == math.inf:
        return bool(poller.poll())
    while True:
        left = max(deadline - time.monotonic(), 0)
        if poller.poll(min(left, _LONGEST_WAIT) * 1000):
            return True
        if left <= _LONGEST_WAIT:
            return False
