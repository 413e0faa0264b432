"""Keeps a second daemon off the first one's socket and state."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gerund.errors import Code, GerundError


@contextmanager
def exclusive(lock: Path, what: str) -> Iterator[None]:
    """The kernel drops the lock when the process dies, so none is ever stale."""
    descriptor = os.open(lock, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise GerundError(Code.ALREADY_EXISTS, f"another gerundd is using {what}") from None
        yield
    finally:
        os.close(descriptor)
