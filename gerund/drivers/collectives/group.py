"""Keeps ranks in step, so that one's failure or a mismatch ends a run on all instead of hanging."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from gerund.drivers.collectives.transport import Call, Message, Stuck, Transport
from gerund.errors import Code, GerundError
from gerund.graph import Array

ENTER, DATA, END, LEAVE = "enter", "data", "end", "leave"


class Group:
    """Work comes in rounds, and every rank closes each round with `finish`, whatever happened."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.rank, self.size = transport.rank, transport.size
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self._unread: dict[int, deque[Message]] = {rank: deque() for rank in range(self.size)}
        self._ended: dict[int, Message] = {}
        self._left: set[int] = set()
        self._secondary_streams: dict[int, list[int]] = {}

    def collect(self, task: str, call: Call, extent: list[Any]) -> None:
        """Make the call once every rank has come to it with the same `extent`."""
        purpose = [task, call.kind, call.reduction, call.root, call.source.dtype.name, extent]
        waiting = f"{call.kind} {task!r} ({call.source.dtype}{extent})"
        self.tell(Message(ENTER, {"purpose": purpose}))
        for peer in self.peers:
            if self._next(peer, ENTER, waiting).fields["purpose"] != purpose:
                raise Stuck(waiting)
        self.transport.collect(call)

    def send(self, peer: int, array: Array) -> None:
        self.transport.send(peer, Message(DATA, {}, {"": array}))

    def receive(self, task: str, peer: int) -> Array:
        return self._next(peer, DATA, f"Receive {task!r} from rank {peer}").arrays[""]

    def tell(self, message: Message) -> None:
        for peer in self.peers:
            self.transport.send(peer, message)

    def listen(self) -> Message | None:
        """Between rounds, what rank 0 says next; None once it has left."""
        message = self.transport.receive(0)
        return None if message.kind == LEAVE else message

    def finish(
        self, fields: Mapping[str, Any], for_first: Mapping[str, Array] | None = None
    ) -> list[Message]:
        """End the round, and return each rank's last message. Only rank 0 gets the arrays."""
        own = Message(END, fields, for_first or {})
        for peer in self.peers:
            self.transport.send(peer, own if peer == 0 else Message(END, fields))
        for peer in self.peers:
            while peer not in self._ended:
                self._read(peer, may_give_up=False)
        ended, self._ended = self._ended | {self.rank: own}, {}
        for unread in self._unread.values():
            unread.clear()
        return [ended[rank] for rank in range(self.size)]

    def secondary_streams(self, main: int, count: int, first_free: int) -> list[int]:
        """A task's helper streams, from its main stream's pool. Only the shortfall is created."""
        pool = self._secondary_streams.setdefault(main, [])
        made = first_free + sum(map(len, self._secondary_streams.values()))
        pool += range(made, made + count - len(pool))
        return pool[:count]

    def leave(self) -> None:
        self.tell(Message(LEAVE))
        self.transport.close()

    def _next(self, peer: int, kind: str, waiting: str) -> Message:
        unread = self._unread[peer]
        while True:
            for index, message in enumerate(unread):
                if message.kind == kind:
                    del unread[index]
                    return message
            # A peer that has ended, or that waits in a collective, sends nothing more.
            if peer in self._ended or any(m.kind == ENTER for m in unread):
                raise Stuck(waiting)
            try:
                self._read(peer, may_give_up=True)
            except Stuck:
                raise Stuck(waiting) from None

    def _read(self, peer: int, may_give_up: bool) -> None:
        if peer not in self._left:
            message = self.transport.receive(peer, may_give_up=may_give_up)
            if message.kind == END:
                self._ended[peer] = message
                return
            if message.kind != LEAVE:
                self._unread[peer].append(message)
                return
            self._left.add(peer)
        raise GerundError(Code.WORKER_FAILED, f"rank {peer} has closed the model")
