"""Serves the page on loopback until a signal comes."""

import os
import secrets
import signal
import socket
import webbrowser
from collections.abc import Callable
from functools import partial
from typing import Any

import trio
from hypercorn.config import Config
from hypercorn.trio import serve

from gerund.errors import Code, GerundError
from gerund_client.ui.daemon_client import DaemonClient
from gerund_client.ui.guard import Guard
from gerund_client.ui.routes import application
from gerund_client.ui.workbench import Workbench

_HOST = "127.0.0.1"
# The page sends a file of up to 64 MiB, in base64.
_MOST_MESSAGE_BYTES = 88 << 20
# A tunnel that has died closes nothing, but writing to it shows that.
_PING_SECONDS = 20


async def serve_page(
    daemon_socket: str | None, port: int, announce: Callable[[str], None], *, opens_browser: bool
) -> None:
    """`announce` gets the page's address once it can be opened."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        message = (
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; try another --port"
        )
        raise GerundError(Code.UNAVAILABLE, message) from None
    origin = f"http://{_HOST}:{listener.getsockname()[1]}"
    config = Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.loglevel, config.graceful_timeout = "WARNING", 0
    config.websocket_max_message_size = _MOST_MESSAGE_BYTES
    config.websocket_ping_interval = _PING_SECONDS
    token = secrets.token_urlsafe(24)
    ticket = secrets.token_urlsafe(24) if opens_browser else None
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with DaemonClient(daemon_socket) as client, trio.open_nursery() as nursery:
            app: Any = Guard(application(Workbench(client), token), token, ticket)
            await nursery.start(serve, app, config)
            announce(f"{origin}/{token}/")
            if ticket:
                # Some browsers return only when they are closed.
                in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)
                nursery.start_soon(in_thread, webbrowser.open, f"{origin}/{ticket}/")
            await anext(signals)
            nursery.cancel_scope.cancel()
