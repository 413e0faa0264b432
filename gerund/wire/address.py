"""Where daemons listen unless they are told otherwise."""

import os
from pathlib import Path

SYSTEM_SOCKET = Path("/run/gerund/gerund.sock")
# The variable in which a daemon tells its loader where it listens.
LOADER_SOCKET = "GERUND_LOADER_SOCKET"


def user_socket() -> Path:
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        return Path(runtime, "gerund", "gerund.sock")
    return Path(f"/tmp/gerund-{os.getuid()}/gerund.sock")


def is_ours(path: Path) -> bool:
    """Whether this user owns the path. In /tmp, another user could have made it first."""
    try:
        return path.lstat().st_uid == os.getuid()
    except OSError:
        return False


def find_socket() -> Path:
    """GERUND_SOCKET, else the user's own daemon's socket, else the system's."""
    if named := os.environ.get("GERUND_SOCKET"):
        return Path(named)
    own = user_socket()
    return own if is_ours(own.parent) and is_ours(own) else SYSTEM_SOCKET
