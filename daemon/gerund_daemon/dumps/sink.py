"""Where a subscription's records go, whatever carries them."""

from collections.abc import Sequence
from typing import Protocol

from gerund.errors import GerundError
from gerund.wire.codec import Buffer, Fields


class Sink(Protocol):
    @property
    def reader(self) -> Fields:
        """Who reads it, as fields for the log."""

    async def send(self, item: Fields, buffers: Sequence[Buffer] = (), more: bool = False) -> None:
        """Return once the daemon no longer holds the item. That may take any time.

        `more` promises another item at once, with which a small one may then leave.
        """

    def cancel(self, error: GerundError) -> None:
        """Cancel the subscribing task, which may be stuck in `send`, and tell the reader why."""
