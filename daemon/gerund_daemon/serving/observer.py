"""How metrics and dumps learn what the models do."""

from typing import TYPE_CHECKING

from gerund.wire.codec import Frame

if TYPE_CHECKING:
    from gerund_daemon.models.deployment import Deployment


class Observer:
    """Override what you need. The plain methods lie on the request path: keep them quick."""

    def request_finished(
        self, model: str, code: str, queue_time: float, compute_time: float, tripped: bool
    ) -> None:
        """`code` is "ok" or an error's code."""

    def batch_started(self, model: str, size: int) -> None:
        """`size` requests went to the worker as one run."""

    def worker_lost(self, model: str) -> None:
        """The worker crashed or passed its run limit, and will be restarted."""

    def records_dropped(self, model: str, count: int) -> None:
        """A subscriber was too slow for these."""

    def model_unloaded(self, model: str) -> None:
        """The model's last request has finished. A swap does not count."""

    async def worker_started(self, deployment: "Deployment") -> None:
        """After a load, swap or restart, before the new worker gets a request.

        `deployment.ask` already works. A load can still fail after this.
        """

    async def worker_event(self, deployment: "Deployment", frame: Frame) -> None:
        """The worker sent `frame.header["event"]`. Waiting here makes the worker wait.

        No reply is read meanwhile, so never wait here for `deployment.ask`.
        """
