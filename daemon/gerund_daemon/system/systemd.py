"""The daemon's side of systemd's protocols: notification, the watchdog and socket activation."""

import os
import socket
import time

import structlog
import trio

from gerund.errors import Code, GerundError

# Meant for the daemon alone, so workers do not inherit them.
VARIABLES = frozenset(
    {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES"}
)
_FIRST_DESCRIPTOR = 3

log = structlog.get_logger()


def notify(*assignments: str) -> None:
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        try:
            sock.sendto("\n".join(assignments).encode(), socket.MSG_DONTWAIT, address)
        except OSError as error:
            log.warning("notify_failed", reason=str(error))


def notify_reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


async def feed_watchdog() -> None:
    """Runs in the loop that serves requests, so that a stuck loop starves the watchdog."""
    microseconds = int(os.environ.get("WATCHDOG_USEC", 0))
    if microseconds and int(os.environ.get("WATCHDOG_PID", os.getpid())) == os.getpid():
        while True:
            notify("WATCHDOG=1")
            await trio.sleep(microseconds / 1e6 / 3)


def is_activated() -> bool:
    return os.environ.get("LISTEN_PID") == str(os.getpid())


def activated_socket() -> socket.socket | None:
    if not is_activated():
        return None
    if os.environ.get("LISTEN_FDS") == "1":
        sock = socket.socket(fileno=_FIRST_DESCRIPTOR)
        sock.set_inheritable(False)
        if (sock.family, sock.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
            return sock
    raise GerundError(Code.INVALID_ARGUMENT, "socket activation must pass one Unix stream socket")
