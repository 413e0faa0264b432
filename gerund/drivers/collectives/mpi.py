"""Ranks that are processes of one `mpiexec`."""

import contextlib
import os
import select
import socket
import time
from typing import Any

import msgpack
import numpy as np

from gerund.drivers.collectives.transport import Call, Message
from gerund.errors import Code, GerundError
from gerund.wire.tensors import aligned, pack, unpack

_SPIN_SECONDS = 200e-6
_SHORTEST_NAP = 50e-6
# Ranks on one machine wake each other through a socket, the bell. A rank on another machine cannot,
# so a receiver also polls for messages.
_LONGEST_NAP = 2e-3
_LONGEST_NAP_WITH_BELL = 1.0


def import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise GerundError(
            Code.UNSUPPORTED, f"several cpu ranks need MPI: install gerund[mpi] ({error})"
        ) from None
    return MPI


class MpiTransport:
    """Every rank must create its transports in the same order.

    MPI spins while it waits. So a rank sleeps on a datagram socket instead, which a sender on the
    same machine rings; the bell carries nothing, and a stray ring only costs a look.
    """

    def __init__(self) -> None:
        self._mpi = mpi = import_mpi()
        self._comm = mpi.COMM_WORLD.Dup()
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self._bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._bell.bind("")
        neighbours = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        self._bells: dict[int, bytes] = dict(
            neighbours.allgather((self.rank, self._bell.getsockname()))
        )
        neighbours.Free()
        self.local_size = len(self._bells)
        self._sending: list[Any] = []

    def send(self, peer: int, message: Message) -> None:
        descriptions, buffers = pack(message.arrays)
        header = msgpack.packb([message.kind, dict(message.fields), descriptions])
        prefix = len(header).to_bytes(8, "little") + header
        whole = b"".join([prefix.ljust(aligned(len(prefix)), b"\0"), *buffers])
        self._sending.append(self._comm.Isend([whole, self._mpi.BYTE], peer))
        if peer in self._bells:
            # If the socket is full, a wake-up is already waiting there.
            with contextlib.suppress(OSError):
                self._bell.sendto(b"", self._bells[peer])

    def receive(self, peer: int, *, may_give_up: bool = False) -> Message:
        status = self._mpi.Status()
        self._await(peer, status)
        whole = np.empty(status.Get_count(self._mpi.BYTE), np.uint8)
        self._comm.Recv([whole, self._mpi.BYTE], peer)
        end = 8 + int.from_bytes(whole[:8].data, "little")
        kind, fields, descriptions = msgpack.unpackb(whole[8:end].data)
        return Message(kind, fields, unpack(descriptions, whole[aligned(end) :].data))

    def _await(self, peer: int, status: Any) -> None:
        stirred = time.monotonic()
        while not self._comm.Iprobe(peer, status=status):
            self._sending = [request for request in self._sending if not request.Test()]
            quiet = time.monotonic() - stirred
            if quiet < _SPIN_SECONDS:
                os.sched_yield()
                continue
            # MPI makes progress on a large message only while its sender keeps testing the request.
            rings = peer in self._bells and not self._sending
            nap = (
                _LONGEST_NAP_WITH_BELL
                if rings
                else min(max(quiet / 8, _SHORTEST_NAP), _LONGEST_NAP)
            )
            if select.select([self._bell], [], [], nap)[0]:
                self._bell.recv(1)
                stirred = time.monotonic()

    def collect(self, call: Call) -> None:
        comm, byte = self._comm, self._mpi.BYTE
        source, target = call.source, call.target
        if call.kind == "AllGather":
            counts = [count * source.itemsize for count in call.counts]
            request = comm.Iallgatherv(
                [source.view(np.uint8), byte], [target.view(np.uint8), counts, byte]
            )
        elif call.kind == "Broadcast":
            target[...] = source
            request = comm.Ibcast([target.view(np.uint8), byte], call.root)
        else:
            operation = getattr(self._mpi, (call.reduction or "").upper())
            if call.kind == "AllReduce":
                request = comm.Iallreduce(source, target, operation)
            elif call.kind == "Reduce":
                request = comm.Ireduce(source, target, operation, call.root)
            else:
                request = comm.Ireduce_scatter_block(source, target, operation)
        # Yielding matters where there are more ranks than cores.
        while not request.Test():
            os.sched_yield()

    def close(self) -> None:
        self._bell.close()
