"""The daemon's handle on one worker process."""

import itertools
import signal
from collections.abc import Awaitable, Callable, Sequence

import trio

from gerund.errors import Code, GerundError
from gerund.wire.codec import Buffer, Fields, Frame
from gerund.wire.messages import result_of
from gerund_daemon.serving.channel import Channel
from gerund_daemon.serving.jobs import Job

_LAST_LOOK = 0.05


class Worker:
    def __init__(self, process: trio.Process, channel: Channel) -> None:
        self.pid = process.pid
        self._process = process
        self._channel = channel
        self._ids = itertools.count(1)
        self._questions: dict[int, trio.MemorySendChannel[Fields]] = {}
        # Answers that the worker owes, and when it last had none to give or gave one.
        self._owed = 0
        self._busy_since = 0.0
        self._held_up = False
        self._gone = False

    def run(self, batch: Sequence[Job], now: float) -> bool:
        """Whether the batch went out, which it does not to a worker that has died."""
        self._owe(len(batch), now)
        self._channel.count_unsent(False)
        for job in batch:
            more = job is not batch[-1]
            fields = job.fields | {"more": True} if more else job.fields
            self._channel.send(fields, job.buffers, job.files, more=more)
        return not self._channel.broken

    def generate(self, request: Fields, now: float) -> bool:
        """As `run`. The run limit then applies to each step, which the worker reports."""
        self._owe(1, now)
        self._channel.send(request)
        return not self._channel.broken

    def abandon(self) -> None:
        """The batch's jobs have all ended, and given up their claims."""
        self._channel.count_unsent(True)
        self.tell("abandon", {})

    def tell(self, op: str, fields: Fields) -> None:
        self._channel.send({**fields, "op": op})

    async def ask(self, op: str, fields: Fields, buffers: Sequence[Buffer] = ()) -> Fields:
        """The worker answers between runs."""
        question = next(self._ids)
        self._questions[question], answer = trio.open_memory_channel[Fields](1)
        try:
            if not self._gone:
                self._channel.send({**fields, "id": question, "op": op}, buffers)
                self._owe(1, trio.current_time())
                return result_of(await answer.receive())
        except trio.EndOfChannel:
            pass
        finally:
            del self._questions[question]
        raise GerundError(Code.WORKER_FAILED, "the model's worker stopped before it answered")

    async def listen(
        self, answered: Callable[[Frame], None], event: Callable[[Frame], Awaitable[None]]
    ) -> str:
        """Pass on what the worker says until it dies, then say how it died."""
        while True:
            try:
                frames = await self._channel.receive()
            except (OSError, GerundError):
                return await self._cause_of_death()
            for frame in frames:
                if "event" in frame.header:
                    await self._off_the_clock(event(frame), frame.header["event"])
                    continue
                if "item" in frame.header:
                    answered(frame)
                    continue
                if (step := frame.header.get("generated")) is None or "answer" in step:
                    self._owed -= 1
                if self._owed:
                    self._busy_since = trio.current_time()
                question = frame.header.get("id")
                if question is None:
                    answered(frame)
                elif question in self._questions:
                    self._questions[question].send_nowait(frame.header)

    async def wait_overdue(self, limit: Callable[[], float]) -> None:
        """Return once the worker has spent `limit()` seconds on one thing."""
        while True:
            left = limit() - self._time_spent()
            if left <= 0:
                # If it was the daemon that stood still, the answer is waiting to be read.
                await trio.sleep(_LAST_LOOK)
                if self._time_spent() >= limit():
                    return
                continue
            # The limit changes when loading ends and when settings are reloaded.
            await trio.sleep(min(left, 1))

    def close(self) -> None:
        self._gone = True
        self._channel.close()
        for answer in self._questions.values():
            answer.close()

    async def _off_the_clock(self, waiting: Awaitable[None], event: Fields) -> None:
        """Waiting for a subscriber, and work between runs, are no part of the run limit."""
        spent = 0.0 if event.get("between_runs") else self._time_spent()
        self._held_up = True
        await waiting
        self._held_up, self._busy_since = False, trio.current_time() - spent

    def _time_spent(self) -> float:
        return trio.current_time() - self._busy_since if self._owed and not self._held_up else 0.0

    def _owe(self, count: int, now: float) -> None:
        if not self._owed:
            self._busy_since = now
        self._owed += count

    async def _cause_of_death(self) -> str:
        with trio.move_on_after(2):
            status = await self._process.wait()
            if status >= 0:
                return f"exited with status {status}"
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return "broke its connection"
