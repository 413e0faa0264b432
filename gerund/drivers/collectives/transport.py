"""What a way of connecting ranks has to offer."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from gerund.graph import Array


class Message(NamedTuple):
    kind: str
    fields: Mapping[str, Any] = MappingProxyType({})
    arrays: Mapping[str, Array] = MappingProxyType({})


class Call(NamedTuple):
    """A collective of all ranks, on dense vectors of one type."""

    kind: str
    source: Array
    target: Array
    reduction: str | None = None
    root: int | None = None
    # For AllGather, how many elements each rank gives.
    counts: Sequence[int] = ()
    # The task's own bytes and streams, for a library that can use them.
    private_def: bytes = b""
    secondary_streams: Sequence[int] = ()


class Stuck(Exception):
    """What this rank waits for will never come."""


class Transport(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def local_size(self) -> int:
        """How many of the ranks share this machine."""

    def send(self, peer: int, message: Message) -> None:
        """Returns at once; the arrays may then be overwritten. Messages keep their order."""

    def receive(self, peer: int, *, may_give_up: bool = False) -> Message:
        """Waits without using the CPU. With `may_give_up`, may raise `Stuck` in a deadlock."""

    def collect(self, call: Call) -> None:
        """Fill `call.target`. Every rank has agreed to make this same call."""

    def close(self) -> None: ...
