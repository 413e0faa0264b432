"""A worker of several MPI ranks. Rank 0 talks to the daemon, and the others follow it."""

import os

import msgpack

from gerund.drivers.collectives.mpi import import_mpi
from gerund.wire.codec import Fields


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
