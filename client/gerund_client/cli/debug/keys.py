"""Key presses, read without waiting."""

import os
import re
import select
import sys
import termios
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gerund_client.cli.app import can_redraw

_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)


@contextmanager
def key_presses() -> Iterator[Callable[[], list[str]]]:
    """Yields a way to get the keys since it was last called. Ctrl-C still interrupts."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield list
        return
    terminal = sys.stdin.fileno()

    def read() -> list[str]:
        # After Ctrl-Z and `bg`, the keys are the shell's.
        if not (select.select([terminal], [], [], 0)[0] and can_redraw(sys.stdin)):
            return []
        return _KEY.findall(os.read(terminal, 1024).decode(errors="ignore"))

    settings = termios.tcgetattr(terminal)
    tty.setcbreak(terminal)
    try:
        yield read
    finally:
        termios.tcsetattr(terminal, termios.TCSADRAIN, settings)
