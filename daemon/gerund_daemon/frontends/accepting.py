"""Taking new connections from a listening socket, for every front."""

import socket
from collections.abc import Callable
from typing import NoReturn

import structlog
import trio

# Seconds to wait when the daemon is out of descriptors or memory.
_BACK_OFF = 0.5

log = structlog.get_logger()


async def accept_forever(
    listener: socket.socket, accepted: Callable[[socket.socket], None]
) -> NoReturn:
    while True:
        await trio.lowlevel.wait_readable(listener)
        try:
            accepted(listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            continue
        except OSError as error:
            log.error("accept_failed", reason=error)
            await trio.sleep(_BACK_OFF)
