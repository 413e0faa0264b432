"""Handing this process over to the daemon."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

_DAEMON_SIGNALS = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP})


def become(command: Sequence[str]) -> NoReturn:
    # A signal that comes while the daemon starts stays pending until the daemon can act on it.
    signal.pthread_sigmask(signal.SIG_BLOCK, _DAEMON_SIGNALS)
    if os.getpid() == 1:
        sys.exit(_run_as_init(command))
    os.execv(command[0], list(command))


def _run_as_init(command: Sequence[str]) -> int:
    """A container's first process inherits every orphan, such as a killed worker's ranks."""
    # In a session of its own, so that a terminal's Ctrl-C arrives once, through us.
    daemon = os.posix_spawn(command[0], list(command), os.environ, setsid=True)

    def pass_on(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(daemon, number)

    for number in _DAEMON_SIGNALS:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _DAEMON_SIGNALS)
    while (ended := os.wait())[0] != daemon:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status
