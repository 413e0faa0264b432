"""Serving HTTP for as long as the daemon runs."""

import ipaddress

import structlog
import trio

from gerund_daemon.http.connections import Connections, listen
from gerund_daemon.http.exchange import Application
from gerund_daemon.http.messages import invalid
from gerund_daemon.http.metrics import Metrics
from gerund_daemon.http.routes import Routes
from gerund_daemon.manager import ModelManager

log = structlog.get_logger()


async def serve(manager: ModelManager, *, task_status: trio.TaskStatus[None]) -> None:
    """When cancelled, gives answers that are on their way a moment to arrive."""
    settings = manager.settings.http
    assert settings.address
    listeners = await listen(settings.address)
    addresses = [listener.socket.getsockname()[:2] for listener in listeners]
    loopback = all(ipaddress.ip_address(host).is_loopback for host, _ in addresses)
    if not (loopback or settings.token or settings.infer_token):
        raise invalid(
            f"HTTP on {settings.address} can be reached from other hosts, so it needs a token: "
            "set http.token_file or http.infer_token_file"
        )
    metrics = Metrics(manager)
    manager.observers.append(metrics)
    application = Application(manager, Routes(manager, metrics), metrics, loopback=loopback)
    connections = Connections(application, manager)
    for host, port in addresses:
        log.info("http_ready", host=host, port=port)
    task_status.started()
    async with trio.open_nursery() as handlers:
        try:
            await trio.serve_listeners(connections.serve, listeners, handler_nursery=handlers)
        finally:
            with trio.CancelScope(shield=True):
                await connections.close()
