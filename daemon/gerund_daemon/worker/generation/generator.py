"""Takes `generate` requests, and makes their tokens a step at a time."""

import time
from collections import Counter, defaultdict

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.runtime.decoding import Decoder
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Fields
from gerund.wire.messages import failure
from gerund_daemon.worker.debug.debugger import Debugger
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit
from gerund_daemon.worker.generation.cache_pool import CachePool
from gerund_daemon.worker.generation.language import Language
from gerund_daemon.worker.generation.prompts import read_request, usable_context
from gerund_daemon.worker.generation.requests import Request, TokenSequence
from gerund_daemon.worker.generation.schedule import Schedule
from gerund_daemon.worker.generation.stepping import Stepper
from gerund_daemon.worker.inference import Answer
from gerund_daemon.worker.reclaiming import Reclaimer

# Waking the daemon and the clients takes a core from the model, so quick steps are reported
# together. A first token and an answer never wait. An empty report restarts the run limit.
_SECONDS_BETWEEN_REPORTS = 0.025
# Reports come half as often with more requests than this, or with records of every step: each
# wakes more readers, and more code that the steps have driven out of the processor's caches.
_FEW_REQUESTS = 4


class Generator:
    """For a model that is a decoder. After each `step`, `report` has what to tell the daemon."""

    def __init__(
        self,
        model: LoadedModel,
        language: Language,
        debugger: Debugger,
        reclaimer: Reclaimer,
        limits: Fields,
    ) -> None:
        self._model, self._language, self._reclaimer = model, language, reclaimer
        self._context = usable_context(model, language, limits["max_cache_bytes"])
        self._decoder = Decoder(model, self._context.tokens)
        self._pool = CachePool(self._decoder, limits["max_cache_bytes"])
        self._schedule = Schedule(self._pool, limits["max_sequences"])
        self._runs = debugger.decoder_runs(self._decoder)
        self._stepper = Stepper(self._decoder, self._runs)
        self._requests: dict[int, Request] = {}
        self._items = defaultdict[int, list[Fields]](list)
        self._answers: list[Answer] = []
        self._tokens = Counter[str]()
        self._report_by, self._has_first_token = 0.0, False
        self._held_bytes, self._most_answer_bytes = 0, limits["max_held_bytes"]

    @property
    def next_step(self) -> float:
        """When `step` has work again, on the clock of `time.monotonic`."""
        return 0.0 if self._requests or self._answers else self._pool.next_expiry

    @property
    def is_urgent(self) -> bool:
        """Whether the next report has a first token or an answer."""
        return self._has_first_token or bool(self._answers)

    def add(self, fields: Fields) -> None:
        """Raises `GerundError` for a request that this model cannot serve."""
        request = read_request(fields, self._language, self._decoder.vocabulary, self._context)
        self._schedule.waiting.append(TokenSequence(request, 0, self._language))
        self._requests[request.key] = request

    def cancel(self, key: int) -> None:
        if request := self._requests.get(key):
            self._fail(request, GerundError(Code.CANCELLED, "the request was cancelled"))

    def step(self) -> None:
        self._pool.expire(time.monotonic())
        try:
            self._step()
        except Exception as error:
            log_or_exit(error)
            for request in list(self._requests.values()):
                self._fail(request, error)
        self._note_memory()

    def report(self) -> list[Answer]:
        """The frames that are due: one with all items, and then one for each request that ended."""
        now = time.monotonic()
        if self._requests and not self.is_urgent and now < self._report_by:
            return []
        is_costly = len(self._requests) > _FEW_REQUESTS or self._runs.is_watched_throughout
        self._report_by = now + _SECONDS_BETWEEN_REPORTS * (2 if is_costly else 1)
        report = {"items": list(self._items.items()), "tokens": dict(self._tokens)}
        report |= {"usage": self._usage(), "plan_cache": self._model.plan_cache()}
        frames: list[Answer] = [({"generated": report}, ()), *self._answers]
        self._answers, self._has_first_token = [], False
        self._items.clear()
        self._tokens.clear()
        return frames

    def describe(self) -> Fields:
        return self._usage() | {
            "context": self._context.tokens,
            "cache_bytes_per_token": self._decoder.bytes_per_token,
            "takes_turns": self._decoder.obstacle,
        }

    def _usage(self) -> Fields:
        return {
            "running": len(self._schedule.running),
            "waiting": len(self._schedule.waiting),
            "cache_bytes": self._pool.used_bytes,
            "idle_cache_bytes": self._pool.idle_bytes,
        }

    def _step(self) -> None:
        self._schedule.make_room()
        self._start_waiting()
        ends, middles = self._schedule.next_pieces()
        outcomes = self._stepper.advance(ends, logits=True)
        for sequence, outcome in outcomes + self._stepper.advance(middles, logits=False):
            if outcome is None or sequence.request.key not in self._requests:
                continue
            if isinstance(outcome, GerundError):
                self._fail(sequence.request, outcome)
                continue
            try:
                self._extend(sequence, outcome)
            except GerundError as error:
                self._fail(sequence.request, _explained(error, sequence))

    def _start_waiting(self) -> None:
        while self._schedule.waiting:
            is_watched = self._runs.shows_every_token(self._schedule.waiting[0].request.id)
            if not (sequence := self._schedule.start_next(reuse=not is_watched)):
                return
            if not (request := sequence.request).started:
                request.started, request.cached_tokens = time.monotonic(), sequence.cache.length
                self._tokens.update(prompt=len(request.prompt), cached=request.cached_tokens)

    def _extend(self, sequence: TokenSequence, logits: Array) -> None:
        request = sequence.request
        sequence.extend(logits)
        self._tokens["generated"] += 1
        if not request.first_token:
            request.first_token, self._has_first_token = time.monotonic(), True
            # The other choices start only now, so that they find the prompt in a cache.
            others = reversed(range(1, request.wanted.n))
            self._schedule.waiting.extendleft(
                TokenSequence(request, index, self._language) for index in others
            )
        if request.wanted.stream and (item := sequence.next_item()):
            self._items[request.key].append(item)
        if sequence.finish_reason:
            self._schedule.finish(sequence)
            if (size := sum(map(len, request.choices.values()))) > self._most_answer_bytes:
                self._fail(request, _too_large(request, size, self._most_answer_bytes))
            elif len(request.choices) == request.wanted.n:
                del self._requests[request.key]
                header = {"generated": {"answer": (request.key, {"result": request.result()})}}
                self._answers.append((header, request.payload()))

    def _fail(self, request: Request, error: Exception) -> None:
        self._schedule.remove(request)
        del self._requests[request.key]
        self._answers.append(refusal(request.key, error))
        self._note_memory()

    def _note_memory(self) -> None:
        """Freed caches count as memory that a run no longer needs, so the heap gets trimmed."""
        held = self._pool.used_bytes + self._pool.idle_bytes
        freed, self._held_bytes = max(0, self._held_bytes - held), held
        self._reclaimer.note(freed + self._model.arena_bytes_used(), time.monotonic())


def refusal(key: int, error: Exception) -> Answer:
    return {"generated": {"answer": (key, failure(None, as_gerund_error(error)))}}, ()


def _too_large(request: Request, size: int, limit: int) -> GerundError:
    return GerundError(
        Code.RESOURCE_EXHAUSTED,
        f"{len(request.choices)} of the {request.wanted.n} choices take {size} bytes; "
        f"max_held_bytes is {limit}",
    )


def _explained(error: GerundError, sequence: TokenSequence) -> GerundError:
    message = f"after the token at position {len(sequence.tokens) - 1}, {error.message}"
    explanation = sequence.request.explanation
    return GerundError(error.code, f"{message}: {explanation}" if explanation else message)
