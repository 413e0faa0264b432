"""One model's `generate` jobs. Its worker has many at once, and answers them in any order."""

import itertools
from collections.abc import Callable, Iterator

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.messages import error_of
from gerund_daemon.serving.jobs import Job, Outcome
from gerund_daemon.serving.process import Worker


class Generations:
    """The worker gets `most` jobs at a time. Others wait here, where its crash spares them."""

    def __init__(
        self, pass_item: Callable[[Job, Frame], None], finish: Callable[[Job, Outcome], None]
    ) -> None:
        self.waiting: dict[Job, None] = {}
        # Its sequences and caches, as of the worker's latest step.
        self.usage: Fields = {}
        self._pass_item, self._finish = pass_item, finish
        self._worker: Worker | None = None
        self._most = 0
        # Until the worker has said its last word on them, though they may have been cancelled.
        self._sent: dict[int, Job] = {}
        self._keys = itertools.count()

    def __len__(self) -> int:
        return len(self._sent) + len(self.waiting)

    def __iter__(self) -> Iterator[Job]:
        return itertools.chain(self._sent.values(), self.waiting)

    def attach(self, worker: Worker, most: int) -> None:
        self._worker, self._most = worker, most
        self._send_waiting()

    def detach(self, error: GerundError) -> None:
        self._worker, self.usage = None, {}
        sent, self._sent = self._sent, {}
        for job in sent.values():
            self._finish(job, error)

    def add(self, job: Job) -> None:
        self.waiting[job] = None
        self._send_waiting()

    def discard(self, job: Job) -> None:
        self.waiting.pop(job, None)
        if self._worker and job.fields.get("job") in self._sent:
            self._worker.tell("cancel", {"job": job.fields["job"]})

    def stepped(self, step: Fields, payload: Buffer) -> None:
        """What the worker's latest steps have made: items, or the answer of a job that ended."""
        self.usage = step.get("usage", self.usage)
        for key, (*items, last) in step.get("items", ()):
            job = self._sent[key]
            for item in items:
                self._pass_item(job, Frame({"item": item, "more": True}))
            self._pass_item(job, Frame({"item": last}))
        if "answer" in step:
            key, answer = step["answer"]
            job = self._sent.pop(key)
            self._finish(job, error_of(answer) or (_timed(job, answer["result"]), payload))
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._worker and self.waiting and len(self._sent) < self._most:
            job, key, now = next(iter(self.waiting)), next(self._keys), trio.current_time()
            if not self._worker.generate(job.fields | {"job": key}, now):
                return
            del self.waiting[job]
            job.fields["job"], job.started = key, now
            self._sent[key] = job


def _timed(job: Job, result: Fields) -> Fields:
    """The worker counts from when it got the job."""
    for key in ("queue_time", "first_token_time"):
        result[key] += job.started - job.arrived
    return result | {"request_id": job.fields["request_id"]}
