"""Serving HTTP for as long as the daemon runs."""

from collections import Counter

import trio

from gerund_daemon.frontends.http.connection import HttpFront
from gerund_daemon.frontends.http.metrics import Metrics
from gerund_daemon.frontends.http.openai.routes import openai_routes
from gerund_daemon.frontends.http.routes import inference_protocol_routes
from gerund_daemon.frontends.http.routing import Route, Router
from gerund_daemon.frontends.tcp import TcpServer, listening
from gerund_daemon.models.gateway import Gateway


async def serve(gateway: Gateway, *, task_status: trio.TaskStatus[None]) -> None:
    manager, statuses = gateway.manager, Counter[int]()
    metrics = Metrics(manager, statuses, lambda: server.connections)
    routes = [
        *inference_protocol_routes(gateway),
        *openai_routes(gateway),
        Route("GET", "/metrics", metrics.scrape),
    ]
    settings = manager.settings.http
    async with listening("HTTP", settings.address or "", settings) as listeners:
        front = HttpFront(gateway, Router(routes), statuses, listeners.loopback)
        server = TcpServer("HTTP", lambda: manager.settings.limits, front.serve, front.refuse)
        task_status.started()
        await server.run(listeners)
