"""Serving connections with hypercorn, within limits.

hypercorn's own accept loop has no connection limit, waits for ever on a client that does not
read, and ends with the first connection that raises. So it gets each connection from here.
"""

import contextlib
from typing import Any, cast

import structlog
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.http.messages import error_response
from gerund_daemon.models.manager import ModelManager

log = structlog.get_logger()

# Longer than load balancers keep an idle connection, so that they are the ones to close it.
_IDLE_SECONDS = 75
_LAST_ANSWERS_SECONDS = 2


class _ImpatientStream:
    """A socket stream that hangs up on a peer that stops reading."""

    def __init__(self, stream: trio.SocketStream, patience: float) -> None:
        self._stream = stream
        self._patience = patience

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def send_all(self, data: bytes) -> None:
        with trio.move_on_after(self._patience):
            return await self._stream.send_all(data)
        self._stream.socket.close()
        raise trio.BrokenResourceError


class Connections:
    """Connections outlive the cancellation of their tasks, until `close`."""

    def __init__(self, app: ASGIFramework, manager: ModelManager) -> None:
        self._app = ASGIWrapper(app)
        self._manager = manager
        self._context = WorkerContext(None)
        self._open: dict[trio.SocketStream, trio.CancelScope] = {}
        self._one_closed = trio.lowlevel.ParkingLot()
        self._config = Config()
        self._config.include_server_header = False
        self._config.keep_alive_timeout = _IDLE_SECONDS
        self._config.keep_alive_max_requests = 2**31

    async def serve(self, stream: trio.SocketStream) -> None:
        limits = self._manager.settings.limits
        if len(self._open) >= limits.max_connections:
            await _refuse(stream, f"HTTP is at max_connections, {limits.max_connections}")
            return
        impatient = cast(Any, _ImpatientStream(stream, limits.io_timeout))
        try:
            with self._open.setdefault(stream, trio.CancelScope(shield=True)):
                await TCPServer(self._app, self._config, self._context, {}, impatient).run()
        except Exception as error:
            log.warning("http_connection_failed", reason=repr(error))
        finally:
            del self._open[stream]
            self._one_closed.unpark_all()

    async def close(self) -> None:
        await self._context.terminated.set()
        with trio.move_on_after(_LAST_ANSWERS_SECONDS):
            while self._open:
                await self._one_closed.park()
        for stream, scope in self._open.items():
            # hypercorn shields its writes from cancellation.
            stream.socket.close()
            scope.cancel()


async def _refuse(stream: trio.SocketStream, message: str) -> None:
    response = error_response(GerundError(Code.OVERLOADED, message))
    headers = {**response.headers, "content-length": response.size, "connection": "close"}
    head = f"HTTP/1.1 {response.status.value} {response.status.phrase}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with contextlib.suppress(trio.BrokenResourceError), trio.move_on_after(0.1):
        await stream.send_all(b"".join([head.encode(), b"\r\n", *response.parts]))
        # Closing with the request unread would reset the connection, answer included.
        async for _ in stream:
            pass
