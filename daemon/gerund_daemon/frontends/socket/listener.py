"""The listening socket: systemd's, or one that the daemon binds and removes."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gerund.errors import Code, GerundError
from gerund.wire.address import is_ours, user_socket
from gerund_daemon.system.locks import exclusive
from gerund_daemon.system.systemd import activated_socket

_LONGEST_PATH = 107


@contextmanager
def listening(path: Path, mode: int, spare: Path | None) -> Iterator[socket.socket]:
    """On `spare`, if there is one and another process has `path`."""
    with ExitStack() as stack:
        if sock := activated_socket():
            stack.enter_context(sock)
        else:
            try:
                sock = _bind(path, mode, stack)
            except OSError as error:
                raise GerundError(Code.UNAVAILABLE, f"cannot listen on {path}: {error}") from None
            except GerundError:
                if spare is None:
                    raise
                stack.close()
                sock = stack.enter_context(listening(spare, mode, None))
        sock.setblocking(False)
        yield sock


def _bind(path: Path, mode: int, stack: ExitStack) -> socket.socket:
    if len(os.fsencode(path)) > _LONGEST_PATH:
        raise OSError(f"a socket's path has at most {_LONGEST_PATH} bytes")
    if os.path.lexists(path) and not path.is_socket():
        raise FileExistsError("it exists and is not a socket")
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.parent.chmod(0o711 if mode & 0o077 else 0o700)
    if path == user_socket() and not is_ours(path.parent):
        raise PermissionError(f"{path.parent} belongs to another user")
    stack.enter_context(exclusive(path.with_name(path.name + ".lock"), f"the socket {path}"))
    if path.is_socket():
        _remove_stale(path)
    sock = stack.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(str(path))
    stack.callback(path.unlink, missing_ok=True)
    path.chmod(mode)
    sock.listen(socket.SOMAXCONN)
    return sock


def _remove_stale(path: Path) -> None:
    # An activated daemon holds no lock, so ask the socket itself.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise GerundError(Code.ALREADY_EXISTS, f"another process is using the socket {path}")
