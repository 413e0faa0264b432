"""Serving gRPC for as long as the daemon runs."""

from functools import partial

import trio

from gerund.errors import GerundError
from gerund_daemon.frontends.grpc.calls import Calls, refuse_call
from gerund_daemon.frontends.grpc.http2 import Connection
from gerund_daemon.frontends.grpc.methods import inference_methods
from gerund_daemon.frontends.tcp import TcpServer, TcpStream, listening
from gerund_daemon.models.gateway import Gateway

# Seconds that a connection past max_connections stays, so that its first calls learn why they fail.
_REFUSAL_SECONDS = 1


async def serve(gateway: Gateway, *, task_status: trio.TaskStatus[None]) -> None:
    manager = gateway.manager

    async def serve_connection(tcp: TcpStream) -> None:
        await Connection(tcp, calls.answer, manager.settings.limits).serve()

    async def refuse_connection(tcp: TcpStream, error: GerundError) -> None:
        with trio.move_on_after(_REFUSAL_SECONDS):
            await Connection(tcp, partial(refuse_call, error), manager.settings.limits).serve()

    settings = manager.settings
    async with listening("gRPC", settings.grpc.address or "", settings.http) as listeners:
        calls = Calls(gateway, inference_methods(gateway), loopback=listeners.loopback)
        server = TcpServer(
            "gRPC", lambda: manager.settings.limits, serve_connection, refuse_connection
        )
        task_status.started()
        await server.run(listeners)
