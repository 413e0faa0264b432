"""The ASGI application: one request in, one response out."""

from typing import Any

import trio
from hypercorn.typing import ASGIReceiveCallable, ASGISendCallable, HTTPScope, Scope

from gerund.errors import GerundError
from gerund_daemon.frontends.http.access import check_token
from gerund_daemon.frontends.http.bodies import Body
from gerund_daemon.frontends.http.messages import Request, Response, compress, error_response
from gerund_daemon.frontends.http.metrics import Metrics
from gerund_daemon.frontends.http.routes import Routes
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.system.logs import internal_error

_WRITE_BYTES = 256 * 1024
# Most clients read no answer until they have sent their whole body, even one that is refused.
_DISCARD_SECONDS = 5


class Application:
    def __init__(
        self, manager: ModelManager, routes: Routes, metrics: Metrics, *, loopback: bool
    ) -> None:
        self._manager = manager
        self._routes = routes
        self._metrics = metrics
        self._loopback = loopback

    async def __call__(
        self, scope: Scope, receive: ASGIReceiveCallable, send: ASGISendCallable
    ) -> None:
        if scope["type"] != "http":
            refusal: Any = {"type": "websocket.close"}
            await send(refusal)
            return
        with Body(receive, self._manager.settings.limits, self._manager.budget) as body:
            try:
                response = await self._answer(scope, body)
            except GerundError as error:
                response = error_response(error)
            except Exception as error:
                response = error_response(internal_error(error))
            if response is None or body.disconnected:
                return
            self._metrics.http_answered(response.status)
            body.hold_answer(response.size)
            await _send(response, send, body)

    async def _answer(self, scope: HTTPScope, body: Body) -> Response | None:
        """None if the client left first, which cancels its request."""
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
        token, settings = headers.get("authorization", ""), self._manager.settings.http
        # Before routing, so that a stranger learns nothing from a 404.
        check_token(token, settings, loopback=self._loopback, admin=False)
        route, model = self._routes.find(scope["method"], scope["path"])
        if route.admin:
            check_token(token, settings, loopback=self._loopback, admin=True)
        json_length = await body.read(headers)
        data = memoryview(body.data)
        request = Request(model, headers, data[:json_length], data[json_length:])

        response = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_cancel_on_disconnect, body, nursery.cancel_scope)
            try:
                response = await route.handle(request)
                await compress(response, headers.get("accept-encoding", ""))
            except GerundError as error:
                response = error_response(error)
            nursery.cancel_scope.cancel()
        return response


async def _cancel_on_disconnect(body: Body, scope: trio.CancelScope) -> None:
    while not body.disconnected:
        await body.next_chunk()
    scope.cancel()


async def _send(response: Response, send: ASGISendCallable, body: Body) -> None:
    headers = {**response.headers, "content-length": str(response.size)}
    if not body.complete:
        headers["connection"] = "close"
    await send(
        {
            "type": "http.response.start",
            "status": response.status.value,
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
            "trailers": False,
        }
    )
    parts = [b"".join(response.parts)] if response.size <= _WRITE_BYTES else response.parts
    for part in parts:
        for start in range(0, len(part), _WRITE_BYTES):
            piece = bytes(part[start : start + _WRITE_BYTES])
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    if body.complete:
        await send({"type": "http.response.body", "body": b"", "more_body": False})
        return
    with trio.move_on_after(_DISCARD_SECONDS):
        while not body.complete:
            await body.next_chunk()
    async with trio.open_nursery() as nursery:
        # hypercorn cannot close while its queue of unread chunks is full.
        nursery.start_soon(_cancel_on_disconnect, body, trio.CancelScope())
        await send({"type": "http.response.body", "body": b"", "more_body": False})
        nursery.cancel_scope.cancel()
