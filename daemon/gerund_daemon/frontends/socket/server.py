"""Accepts connections, and answers `status`."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.link import Link
from gerund.wire.messages import PROTOCOL, failure
from gerund_daemon.frontends.accepting import accept_forever
from gerund_daemon.frontends.socket.calls import Call, Operation
from gerund_daemon.frontends.socket.connection import Connection
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.system.access import Peer
from gerund_daemon.system.logs import internal_error

# Past max_connections an operator can still get in, to look and to unload.
_SPARE_FOR_ADMINS = 8


class Server:
    def __init__(
        self, listener: socket.socket, gateway: Gateway, operations: Mapping[str, Operation]
    ) -> None:
        self._listener = listener
        self._gateway = gateway
        self._manager = gateway.manager
        self._operations = {**operations, "status": Operation(self._status, admin=False)}
        self._connections: set[Connection] = set()
        self._started = trio.current_time()
        self._accepting = trio.CancelScope()

    async def serve(self) -> None:
        async with trio.open_nursery() as nursery:
            with self._accepting:
                await accept_forever(self._listener, partial(self._accepted, nursery))

    def stop_accepting(self) -> None:
        self._accepting.cancel()

    def _accepted(self, nursery: trio.Nursery, sock: socket.socket) -> None:
        peer, settings = Peer.of(sock), self._manager.settings
        limit = settings.limits.max_connections
        if len(self._connections) >= limit + _SPARE_FOR_ADMINS * settings.access.is_admin(peer):
            error = GerundError(Code.OVERLOADED, f"the daemon is at max_connections, {limit}")
            with sock, suppress(OSError):
                Link(sock).send(failure(None, error))
            return
        connection = Connection(sock, peer, self._gateway, self._operations)
        self._connections.add(connection)
        nursery.start_soon(self._serve_one, connection)

    async def _serve_one(self, connection: Connection) -> None:
        try:
            await connection.serve()
        except Exception as error:
            internal_error(error)
        finally:
            self._connections.remove(connection)

    async def _status(self, call: Call) -> Fields:
        manager = self._manager
        return {
            "version": manager.version,
            "protocol": PROTOCOL,
            "pid": os.getpid(),
            "uptime": trio.current_time() - self._started,
            "socket": os.fsdecode(self._listener.getsockname()),
            "state_dir": str(manager.store.root),
            "connections": len(self._connections),
            "held_bytes": manager.budget.held,
            "limits": asdict(manager.settings.limits),
            "models": [info.to_wire() for info in manager.list()],
        }
