"""The serving core: the one way from any front to a model.

A front brings a request and a `Claim` for its bytes. Admission, the deadline, cancellation, the
counters and draining all happen from here down, alike for every front.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import trio

from gerund.wire.codec import Buffer, Fields
from gerund.wire.embedding import Embeddings
from gerund.wire.generation import GenerationRequest
from gerund.wire.models import Outputs
from gerund.wire.strings import LIGHT_BYTES, STRING_NAME, has_many_strings
from gerund.wire.tensors import Array, pack, unpack
from gerund_daemon.models.manager import ModelManager
from gerund_daemon.serving.answers import Answer
from gerund_daemon.serving.budget import Claim
from gerund_daemon.serving.jobs import Job, read_embedding, read_generation, read_job

# Seconds that a stopping daemon waits for clients that read nothing of their last answers.
_STALLED_READERS = 2.0


class Gateway:
    def __init__(self, manager: ModelManager) -> None:
        self.manager = manager
        # From a random start, so that request ids differ across restarts.
        self._sessions = itertools.count(1 + secrets.randbits(40))
        # For the fronts whose connections own nothing in a worker.
        self._shared_session = self.new_session()
        self._requests = itertools.count(1)

    def new_session(self) -> int:
        """The owner of kept outputs and shared memory, until `manager.end_session`."""
        return next(self._sessions)

    def claim(self) -> Claim:
        """For one request's bytes; use it in a `with` that lasts until the answer has left."""
        return Claim(self.manager.budget)

    def submit(self, model: str, job: Job) -> None:
        """Queue a job. Unless this raises, its `reply` is called once, perhaps at once.

        The job's claim becomes the size of its inputs, and 0 just before the reply.
        """
        self.manager.deployment(model, job.fields.get("kept")).submit(job)

    @contextmanager
    def stream(
        self, model: str, request: Fields, buffers: Sequence[Buffer], claim: Claim
    ) -> Iterator[Answer]:
        """Submit a request in the socket's form. Leaving the context cancels what is left of it."""
        job, answer = self._start(model, request, buffers, claim)
        try:
            yield answer
        finally:
            job.cancel()

    @contextmanager
    def generate(
        self, model: str, wanted: GenerationRequest, claim: Claim, request_id: str | None = None
    ) -> Iterator[Answer]:
        """As `stream`. Checking a large request takes seconds, so the caller makes `wanted`."""
        answer = Answer(claim)
        job = read_generation(
            wanted,
            {"request_id": request_id},
            session=self._shared_session,
            default_id=self._new_request_id(),
            claim=claim,
            reply=answer.finish,
        )
        job.on_item = answer.add_item
        self.submit(model, job)
        try:
            yield answer
        finally:
            job.cancel()

    async def embed(self, model: str, request: Fields, texts: Buffer, claim: Claim) -> Embeddings:
        """Takes a request in the socket's form. Cancelling the caller cancels it."""
        answer = Answer(claim)
        job = read_embedding(
            request, texts, default_id=self._new_request_id(), claim=claim, reply=answer.finish
        )
        self.submit(model, job)
        try:
            return Embeddings.from_wire(*await answer.result())
        finally:
            job.cancel()

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Array],
        claim: Claim,
        *,
        outputs: Sequence[str] | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
        on_queued: Callable[[], None] | None = None,
    ) -> Outputs:
        """Afterwards the claim holds the outputs. Cancelling the caller cancels the request."""
        if has_many_strings(inputs.values()):
            descriptions, buffers = await trio.to_thread.run_sync(pack, inputs)
        else:
            descriptions, buffers = pack(inputs)
        request: Fields = {"inputs": descriptions}
        if outputs is not None:
            request["outputs"] = list(outputs)
        if timeout is not None:
            request["timeout"] = timeout
        if request_id is not None:
            request["request_id"] = request_id
        job, answer = self._start(model, request, buffers, claim)
        try:
            if on_queued:
                on_queued()
            result, payload = await answer.result()
        finally:
            job.cancel()
        described = result["outputs"]
        if any(d["dtype"] == STRING_NAME and d["size"] > LIGHT_BYTES for d in described.values()):
            return Outputs(await trio.to_thread.run_sync(unpack, described, payload), result)
        return Outputs(unpack(described, payload), result)

    async def drain(self) -> None:
        """Refuse new requests, finish the accepted ones, and let their answers leave."""
        deadline = trio.current_time() + self.manager.settings.limits.drain_timeout
        await self.manager.stop()
        with trio.move_on_at(max(deadline, trio.current_time() + _STALLED_READERS)):
            await self.manager.budget.wait_empty(_STALLED_READERS)

    def _new_request_id(self) -> str:
        return f"{self._shared_session:x}-{next(self._requests)}"

    def _start(
        self, model: str, request: Fields, buffers: Sequence[Buffer], claim: Claim
    ) -> tuple[Job, Answer]:
        answer = Answer(claim)
        job = read_job(
            request,
            buffers,
            (),
            session=self._shared_session,
            default_id=self._new_request_id(),
            limits=self.manager.settings.limits,
            claim=claim,
            reply=answer.finish,
        )
        job.on_item = answer.add_item
        self.submit(model, job)
        return job, answer
