"""A worker of several MPI ranks. Rank 0 talks to the daemon, and the others follow it."""

import os
import re
import signal
from pathlib import Path

import msgpack

from gerund.drivers.collectives.mpi import import_mpi
from gerund.wire.codec import Fields


def join() -> int:
    """Become one of the ranks, and say which."""
    _end_with_the_others()
    _unlink_shared_memory()
    return own_rank()


def own_rank() -> int:
    return int(import_mpi().COMM_WORLD.rank)


def share_request(request: Fields | None) -> Fields:
    """Rank 0's load request, on every rank."""
    shared: Fields = msgpack.unpackb(import_mpi().COMM_WORLD.bcast(msgpack.packb(request)))
    return shared


def keep_to_own_cpus(rank: int, count: int) -> None:
    """Otherwise the scheduler tends to wake a rank on the CPU of the one that woke it."""
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) >= count:
        os.sched_setaffinity(0, cpus[rank * len(cpus) // count : (rank + 1) * len(cpus) // count])


def _end_with_the_others() -> None:
    """When a rank dies, mpiexec interrupts the rest and waits two seconds. Requests need not."""
    signal.signal(signal.SIGINT, lambda *_: os.killpg(0, signal.SIGKILL))


def _unlink_shared_memory() -> None:
    """MPICH removes its files only at a clean exit. Once all have mapped them, they can go."""
    import_mpi().COMM_WORLD.Barrier()
    for path in set(re.findall(r"/dev/shm/mpich_\w+$", Path("/proc/self/maps").read_text(), re.M)):
        Path(path).unlink(missing_ok=True)
