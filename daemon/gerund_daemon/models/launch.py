"""How a worker process is started and connected. Nothing else knows."""

import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import trio

from gerund.errors import Code, GerundError
from gerund.wire.devices import parse_devices
from gerund_daemon.models.worker_output import WorkerOutput
from gerund_daemon.system import systemd


class Launched(NamedTuple):
    """A worker, and the daemon's ends of its socket and output."""

    process: trio.Process
    socket: socket.socket
    output: WorkerOutput


@asynccontextmanager
async def launched(device: str, state_dir: Path) -> AsyncIterator[Launched]:
    """A new worker that can load a model on `device`. Leaving kills and reaps it."""
    # -P keeps the daemon's working folder off the import path.
    command = [*_launcher(device), sys.executable, "-P", "-m", "gerund_daemon.worker"]
    with ExitStack() as kept:
        try:
            with ExitStack() as handed_over:
                ours, theirs = socket.socketpair()
                kept.enter_context(ours)
                handed_over.enter_context(theirs)
                lifeline, held = os.pipe()
                kept.callback(os.close, held)
                handed_over.callback(os.close, lifeline)
                printed, prints = os.pipe()
                output = kept.enter_context(closing(WorkerOutput(printed)))
                handed_over.callback(os.close, prints)
                process = await trio.lowlevel.open_process(
                    [*command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=prints,
                    stderr=prints,
                    pass_fds=[theirs.fileno(), lifeline],
                    env=_environment(state_dir),
                    # Ctrl-C reaches only the daemon, which drains first.
                    start_new_session=True,
                )
                _kill_when_cut(lifeline, process.pid)
        except OSError as error:
            raise GerundError(Code.UNAVAILABLE, f"cannot start a worker: {error}") from None
        try:
            yield Launched(process, ours, output)
        finally:
            if process.poll() is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await process.wait()


def _kill_when_cut(lifeline: int, group: int) -> None:
    """Have the kernel kill the process group when the pipe's other end closes.

    That ends even a worker that is stopped or holds the GIL, however the daemon died.
    PR_SET_PDEATHSIG would fire as soon as the thread that started the worker retires.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def is_mpi_group(device: str) -> bool:
    kind, count = parse_devices(device)
    return kind == "cpu" and count > 1


def _launcher(device: str) -> list[str]:
    """What starts the worker as MPI ranks, each of which inherits the socket."""
    if not is_mpi_group(device):
        return []
    # MPICH's launcher for one machine: it opens no port, and its ranks stay in its process group.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    mpiexec = shutil.which("mpiexec.gforker", path=search)
    if mpiexec is None or find_spec("mpi4py") is None:
        raise GerundError(Code.UNSUPPORTED, "several cpu devices need MPI: install gerund[mpi]")
    return [mpiexec, "-n", str(parse_devices(device)[1])]


def _environment(state_dir: Path) -> dict[str, str]:
    environment = {key: value for key, value in os.environ.items() if key not in systemd.VARIABLES}
    # Local ranks talk through shared memory, and so listen on no network.
    environment |= {"UCX_TLS": "sm,self", "FI_PROVIDER": "shm"}
    # numpy's threads would spin for 2**28 cycles after its import and after each product.
    environment.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    if cache := os.environ.get("CACHE_DIRECTORY"):
        environment.setdefault("GERUND_CACHE_DIR", cache.split(":")[0])
    elif not os.access(os.environ.get("HOME", ""), os.W_OK):
        environment.setdefault("GERUND_CACHE_DIR", str(state_dir / "cache"))
    return environment
