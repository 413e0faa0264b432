"""The daemon's life: put the parts together, serve, reload, stop."""

import signal
from collections.abc import AsyncIterator
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import structlog
import trio

from gerund.errors import Code, GerundError
from gerund_daemon.dumps.recordings import Recordings
from gerund_daemon.dumps.server import DumpServer
from gerund_daemon.dumps.watches import Watches
from gerund_daemon.frontends.socket.dump_operations import dump_operations
from gerund_daemon.frontends.socket.listener import listening
from gerund_daemon.frontends.socket.model_operations import model_operations
from gerund_daemon.frontends.socket.server import Server
from gerund_daemon.frontends.socket.watch_operations import watch_operations
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.models.store import Store
from gerund_daemon.system import systemd
from gerund_daemon.system.loader import run_loader
from gerund_daemon.system.logs import configure_logging
from gerund_daemon.system.settings import Flags, Settings, read_settings

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

log = structlog.get_logger()


async def serve(flags: Flags, settings: Settings) -> None:
    store = Store(settings.state_dir)
    with (
        trio.open_signal_receiver(*_SIGNALS) as signals,
        # First, so that a client started beside the daemon waits in the backlog.
        listening(settings.socket, settings.socket_mode, flags.spare_socket) as listener,
        store.opened() as records,
    ):
        # `gectl serve` holds them back while Python starts.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        async with trio.open_nursery() as nursery:
            manager = ModelManager(settings, store, nursery)
            manager.expects_models = bool(flags.loader)
            gateway = Gateway(manager)
            dumps, recordings = DumpServer(manager), Recordings(manager)
            watches = Watches(manager)
            manager.observers.extend([dumps, recordings, watches])
            await watches.restore()
            await nursery.start(dumps.reports.keep_saving)
            operations = model_operations(manager) | dump_operations(dumps, recordings)
            operations |= watch_operations(watches, manager)
            if settings.http.address:
                await nursery.start(import_module("gerund_daemon.frontends.http").serve, gateway)
            if settings.grpc.address:
                await nursery.start(_grpc_front().serve, gateway)
            manager.restore(records)
            server = Server(listener, gateway, operations)
            nursery.start_soon(server.serve)
            nursery.start_soon(systemd.feed_watchdog)
            async with trio.open_nursery() as starting:
                starting.start_soon(_become_ready, flags, manager, listener.getsockname())
                await _reload_until_stopped(signals, flags, manager)
                starting.cancel_scope.cancel()
            log.info("stopping")
            systemd.notify("STOPPING=1")
            # Only systemd's socket outlives us, so only there is waiting of use to newcomers.
            if systemd.is_activated():
                server.stop_accepting()
            nursery.start_soon(_hurry_on_signal, signals, nursery.cancel_scope)
            await gateway.drain()
            nursery.cancel_scope.cancel()
    log.info("stopped")


def _grpc_front() -> ModuleType:
    if find_spec("h2") is None:
        raise GerundError(Code.UNSUPPORTED, "gRPC needs its extra: pip install 'gerund[grpc]'")
    return import_module("gerund_daemon.frontends.grpc.server")


async def _become_ready(flags: Flags, manager: ModelManager, socket_path: str) -> None:
    if flags.loader:
        await run_loader(flags.loader, socket_path)
        manager.expects_models = False
    log.info("ready", socket=socket_path, state_dir=manager.store.root)
    systemd.notify("READY=1")


async def _reload_until_stopped(
    signals: AsyncIterator[int], flags: Flags, manager: ModelManager
) -> None:
    while await anext(signals) == signal.SIGHUP:
        systemd.notify_reloading()
        try:
            _apply(await trio.to_thread.run_sync(read_settings, flags), manager)
            status = ""
        except GerundError as error:
            log.error("reload_failed", reason=error)
            status = "The last reload failed, so the settings from before it are in force"
        systemd.notify("READY=1", f"STATUS={status}")


def _apply(new: Settings, manager: ModelManager) -> None:
    old = manager.settings
    applied = replace(
        new,
        socket=old.socket,
        socket_mode=old.socket_mode,
        state_dir=old.state_dir,
        spare_worker=old.spare_worker,
        http=replace(new.http, address=old.http.address),
        grpc=old.grpc,
    )
    manager.reconfigure(applied)
    configure_logging(applied.log)
    log.info("reloaded")
    if applied != new:
        log.warning("restart_needed", reason="a setting that is read only at start changed")


async def _hurry_on_signal(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
    """A second Ctrl-C gives up on draining."""
    while await anext(signals) != signal.SIGINT:
        pass
    scope.cancel()
