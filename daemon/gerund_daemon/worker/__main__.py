"""Started by the daemon as `python -m gerund_daemon.worker DESCRIPTOR`."""

import faulthandler
import gc
import select
import socket
import sys
from importlib import import_module


def main() -> None:
    faulthandler.enable()
    sock = socket.socket(fileno=int(sys.argv[1]))
    sock.set_inheritable(False)

    # Nearly all that imports and loading allocate stays, so collecting meanwhile only costs time.
    gc.disable()
    from gerund_daemon.worker.loop import serve

    # While nothing is asked of it, as of a spare, a worker gets ready for the usual device.
    asked = select.poll()
    asked.register(sock, select.POLLIN)
    if not asked.poll(0):
        import_module("gerund.drivers.cpu.driver")

    # Imports leave next to no garbage, so the collection after the load can pass over them.
    gc.freeze()
    serve(sock)


main()
