"""Serving HTTP for as long as the daemon runs."""

import errno
import ipaddress

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund_daemon.frontends.http.connections import Connections
from gerund_daemon.frontends.http.exchange import Application
from gerund_daemon.frontends.http.messages import invalid
from gerund_daemon.frontends.http.metrics import Metrics
from gerund_daemon.frontends.http.routes import Routes
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.system.settings import Http

log = structlog.get_logger()


async def serve(manager: ModelManager, *, task_status: trio.TaskStatus[None]) -> None:
    """When cancelled, gives answers that are on their way a moment to arrive."""
    listeners, loopback = await _listen(manager.settings.http)
    metrics = Metrics(manager)
    manager.observers.append(metrics)
    application = Application(manager, Routes(manager, metrics), metrics, loopback=loopback)
    connections = Connections(application, manager)
    for listener in listeners:
        host, port, *_ = listener.socket.getsockname()
        log.info("http_ready", host=host, port=port)
    task_status.started()
    async with trio.open_nursery() as handlers:
        try:
            await trio.serve_listeners(connections.serve, listeners, handler_nursery=handlers)
        finally:
            with trio.CancelScope(shield=True):
                await connections.close()


async def _listen(settings: Http) -> tuple[list[trio.SocketListener], bool]:
    """The listeners, and whether all of them are on loopback."""
    address = settings.address or ""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 2**16):
        raise invalid(f"the HTTP address must be HOST:PORT, as in 127.0.0.1:8000, not {address!r}")
    listeners = []
    try:
        found = await trio.socket.getaddrinfo(host.strip("[]"), None, type=trio.socket.SOCK_STREAM)
        hosts = sorted({str(entry[4][0]) for entry in found})
        loopback = all(ipaddress.ip_address(host).is_loopback for host in hosts)
        if not (loopback or settings.token or settings.infer_token):
            raise invalid(
                f"HTTP on {address} can be reached from other hosts, so it needs a token: "
                "set http.token_file or http.infer_token_file"
            )
        for host in hosts:
            listeners += await trio.open_tcp_listeners(int(port), host=host)
    except (OSError, UnicodeError) as error:
        # A name such as localhost may also stand for an IPv6 address that the machine lacks.
        if not listeners or getattr(error, "errno", None) == errno.EADDRINUSE:
            reason = getattr(error, "strerror", None) or error
            message = f"cannot serve HTTP on {address}: {reason}"
            raise GerundError(Code.UNAVAILABLE, message) from error
    return listeners, loopback
