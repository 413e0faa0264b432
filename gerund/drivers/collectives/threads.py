"""Ranks that are threads of one process."""

import threading
from collections import deque
from functools import reduce
from types import MappingProxyType

import numpy as np

from gerund.drivers.collectives.transport import Call, Message, Stuck

_COMBINERS = MappingProxyType(
    {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
)


class _Hub:
    def __init__(self, size: int) -> None:
        self.changed = threading.Condition()
        # mail[receiver][sender]
        self.mail: list[list[deque[Message]]] = [
            [deque() for _ in range(size)] for _ in range(size)
        ]
        self.waiting: dict[int, deque[Message]] = {}
        self.calls: dict[int, Call] = {}
        self.barrier = threading.Barrier(size)


def connect_threads(size: int) -> list["ThreadTransport"]:
    hub = _Hub(size)
    return [ThreadTransport(hub, rank, size) for rank in range(size)]


class ThreadTransport:
    def __init__(self, hub: _Hub, rank: int, size: int) -> None:
        self._hub, self.rank, self.size, self.local_size = hub, rank, size, size

    def send(self, peer: int, message: Message) -> None:
        copies = {name: array.copy() for name, array in message.arrays.items()}
        with self._hub.changed:
            self._hub.mail[peer][self.rank].append(message._replace(arrays=copies))
            self._hub.changed.notify_all()

    def receive(self, peer: int, *, may_give_up: bool = False) -> Message:
        hub = self._hub
        box = hub.mail[self.rank][peer]
        with hub.changed:
            hub.waiting[self.rank] = box
            # If all ranks now wait, that is a deadlock, so wake the others to check.
            hub.changed.notify_all()
            try:
                while not box:
                    if (
                        may_give_up
                        and len(hub.waiting) == self.size
                        and not any(hub.waiting.values())
                    ):
                        raise Stuck
                    hub.changed.wait()
                return box.popleft()
            finally:
                del hub.waiting[self.rank]

    def collect(self, call: Call) -> None:
        hub = self._hub
        hub.calls[self.rank] = call
        hub.barrier.wait()
        try:
            sources = [hub.calls[rank].source for rank in range(self.size)]
            if call.kind == "AllGather":
                np.concatenate(sources, out=call.target)
            elif call.kind == "Broadcast":
                call.target[...] = sources[call.root or 0]
            elif call.root in (None, self.rank):
                start = self.rank * call.target.size if call.kind == "ReduceScatter" else 0
                parts = [source[start : start + call.target.size] for source in sources]
                with np.errstate(all="ignore"):
                    call.target[...] = reduce(_COMBINERS[call.reduction or ""], parts)
        finally:
            # No rank may overwrite its source while another still reads it.
            hub.barrier.wait()

    def close(self) -> None:
        self._hub.calls.pop(self.rank, None)
