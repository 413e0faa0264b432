"""The command that gives the daemon of `gectl serve` its models. A daemon never compiles."""

import os
from collections.abc import Sequence

import trio

from gerund.errors import Code, GerundError
from gerund.wire.address import LOADER_SOCKET
from gerund_daemon.system import systemd


async def run_loader(command: Sequence[str], socket_path: str) -> None:
    """Cancelling sends it SIGTERM. If it fails, it has printed why."""
    environment = {key: value for key, value in os.environ.items() if key not in systemd.VARIABLES}
    ended = await trio.run_process(
        command,
        env=environment | {LOADER_SOCKET: socket_path},
        check=False,
        # Ctrl-C reaches only the daemon, which then knows that nothing failed.
        start_new_session=True,
    )
    if ended.returncode:
        how = f" (the loader got signal {-ended.returncode})" if ended.returncode < 0 else ""
        raise GerundError(Code.INVALID_MODEL, f"stopped, since not every model was loaded{how}")
