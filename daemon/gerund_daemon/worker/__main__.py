"""Started by the daemon as `python -m gerund_daemon.worker DESCRIPTOR`."""

import faulthandler
import os
import select
import socket
import sys
import threading


def _exit_with_daemon(sock: socket.socket) -> None:
    """Even in the middle of a run, and even if the daemon was killed."""
    poller = select.poll()
    poller.register(sock, select.POLLRDHUP)
    poller.poll()
    os._exit(0)


def main() -> None:
    faulthandler.enable()
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)
    threading.Thread(target=_exit_with_daemon, args=(sock,), daemon=True).start()

    from gerund_daemon.worker.loop import serve

    serve(sock)


main()
