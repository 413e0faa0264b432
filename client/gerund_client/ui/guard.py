"""Lets through only the requests of a page that was opened with the token."""

import re
import secrets
from types import MappingProxyType

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

# With any port, since an SSH tunnel may change it.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = MappingProxyType(
    {
        # Plotly writes styles into the page, and draws a heat map as an image.
        "content-security-policy": (
            "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
            "frame-ancestors 'self'; base-uri 'none'; form-action 'none'"
        ),
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
)


class Guard:
    """The token is the first part of every path. A cookie would go to all ports of the host."""

    def __init__(self, app: ASGIApp, token: str, ticket: str | None) -> None:
        """`ticket` leads to the token once. A browser's command line is no secret."""
        self._app, self._token, self._ticket = app, token, ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self._app
        if scope["type"] != "lifespan" and (answer := self._answer(scope)):
            app = answer if scope["type"] == "http" else WebSocketClose()
        await app(scope, receive, send_with_headers)

    def _answer(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if not _OWN_HOST.fullmatch(host):
            return _refusal("gectl ui answers only at 127.0.0.1 or localhost.")
        # A browser names the origin of every WebSocket, but not of a plain GET.
        origin = headers.get("origin", f"http://{host}" if scope["type"] == "http" else "")
        if origin != f"http://{host}":
            return _refusal("gectl ui answers only its own page.")
        given = scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
        if self._ticket and secrets.compare_digest(given, self._ticket.encode()):
            self._ticket = None
            return RedirectResponse(f"/{self._token}/")
        if not secrets.compare_digest(given, self._token.encode()):
            return _refusal("Open the address that gectl ui printed. Each run has a new one.")
        return None


def _refusal(reason: str) -> Response:
    return PlainTextResponse(f"{reason}\n", 403)
