"""How dumps learn what the models' workers do."""

from typing import Protocol

from gerund.wire.codec import Fields, Frame
from gerund_daemon.models.store import ModelRecord
from gerund_daemon.serving.counters import Counters


class Observed(Protocol):
    """What an observer sees of a deployment."""

    name: str
    record: ModelRecord

    @property
    def counters(self) -> Counters: ...

    def tell(self, op: str, fields: Fields) -> None:
        """Send the worker a message that has no answer."""


class Observer(Protocol):
    def worker_started(self, deployment: Observed) -> None:
        """After a load, swap or restart, before the new worker gets a request.

        A load can still fail after this.
        """

    async def worker_event(self, deployment: Observed, frame: Frame) -> None:
        """The worker sent `frame.header["event"]`. Waiting here makes the worker wait.

        No reply is read meanwhile, so never wait here for an answer from the worker.
        """

    def worker_lost(self, model: str) -> None:
        """The worker crashed, was stopped or passed its run limit, and will be restarted."""

    def model_unloaded(self, model: str) -> None:
        """The model's last request has finished. A swap does not count."""

    async def model_removed(self, model: str) -> None:
        """The store has it no more, so what was kept with it can go. Few observers keep any."""
        return
