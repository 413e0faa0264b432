"""Runs an operation in trio, with no background task."""

import math
from contextlib import suppress
from typing import TypeVar

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Frame
from gerund_client.connection import NO_CALL, Connection
from gerund_client.operations import Operation, Receive

T = TypeVar("T")


class TrioRunner:
    """Tasks may share it: one of those that wait on a connection reads for them all."""

    def __init__(self) -> None:
        self._writing = trio.Lock()
        self._being_read: set[Connection] = set()
        self._followers: dict[tuple[Connection, int], trio.Event] = {}

    async def run(self, operation: Operation[T]) -> T:
        value: object = None
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            while True:
                action = operation.send(value)
                if not isinstance(action, Receive):
                    value = await trio.to_thread.run_sync(action, abandon_on_cancel=True)
                elif action.timeout == math.inf:
                    value = await self._receive(action.connection, action.call_id)
                else:
                    value = await self._receive_within(
                        action.connection, action.call_id, action.timeout
                    )
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            operation.close()

    async def _receive_within(
        self, connection: Connection, call_id: int, timeout: float
    ) -> Frame | None:
        with trio.move_on_after(timeout):
            return await self._receive(connection, call_id)
        # A time-out of 0 still gets what has already come.
        if connection not in self._being_read:
            connection.read()
        return connection.take(call_id)

    async def _receive(self, connection: Connection, call_id: int) -> Frame:
        if connection.link.unsent and call_id != NO_CALL:
            await self._send(connection)
        try:
            while (frame := connection.take(call_id)) is None:
                if connection in self._being_read:
                    self._followers[connection, call_id] = woken = trio.Event()
                    await woken.wait()
                else:
                    await self._read(connection)
            return frame
        finally:
            self._followers.pop((connection, call_id), None)
            if self._followers and connection not in self._being_read:
                self._pass_the_turn(connection)

    async def _send(self, connection: Connection) -> None:
        """Reads meanwhile: the daemon takes no more from a client that leaves replies unread."""

        async def read_for_others() -> None:
            with suppress(GerundError):
                await self._receive(connection, NO_CALL)

        async with self._writing:
            if not connection.link.unsent:
                return
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read_for_others)
                while connection.link.unsent:
                    await trio.lowlevel.wait_writable(connection.link.socket)
                    connection.flush()
                nursery.cancel_scope.cancel()

    async def _read(self, connection: Connection) -> None:
        self._being_read.add(connection)
        try:
            await trio.lowlevel.wait_readable(connection.link.socket)
        finally:
            self._being_read.remove(connection)
        for call_id in connection.read():
            if (woken := self._followers.get((connection, call_id))) is not None:
                woken.set()

    def _pass_the_turn(self, connection: Connection) -> None:
        for (waited_on, _), woken in self._followers.items():
            if waited_on is connection:
                woken.set()
                return
