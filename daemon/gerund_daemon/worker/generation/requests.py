"""A `generate` request in the worker, and the sequence that makes each of its choices."""

from __future__ import annotations

import secrets
import time

import msgpack

from gerund.graph import Array
from gerund.runtime.decoding import SequenceCache
from gerund.wire.codec import Buffer, Fields
from gerund.wire.generation import GenerationRequest, join_choices
from gerund_daemon.worker.generation.language import Language
from gerund_daemon.worker.generation.sampling import Sampler, log_probabilities
from gerund_daemon.worker.generation.transcript import Transcript


class Request:
    """It is done when each choice has `most_tokens` in all, with the prompt, or has stopped."""

    def __init__(
        self, fields: Fields, wanted: GenerationRequest, prompt: list[int], most_tokens: int
    ) -> None:
        self.key: int = fields["job"]
        self.id: str = fields["request_id"]
        self.wanted, self.prompt, self.most_tokens = wanted, prompt, most_tokens
        # Small enough for JSON's numbers.
        self.seed = secrets.randbits(53) if wanted.seed is None else wanted.seed
        self.cached_tokens = self.completion_tokens = 0
        # Those that have ended, by index, in MessagePack: a fraction of their size as objects.
        self.choices: dict[int, bytes] = {}
        # On the clock of `time.monotonic`, or 0 until then.
        self.arrived = time.monotonic()
        self.started = self.first_token = 0.0
        # The tasks in which the guard has tripped, the operators to blame, and the first finding.
        self.tripped: frozenset[str] = frozenset()
        self.blamed: list[str] = []
        self.explanation = ""

    def payload(self) -> list[Buffer]:
        return join_choices([self.choices[index] for index in sorted(self.choices)])

    def result(self) -> Fields:
        result: Fields = {
            "prompt_tokens": len(self.prompt),
            "cached_tokens": self.cached_tokens,
            "completion_tokens": self.completion_tokens,
            "seed": self.seed,
            "queue_time": self.started - self.arrived,
            "compute_time": time.monotonic() - self.started,
            "first_token_time": self.first_token - self.arrived,
        }
        if self.tripped:
            result["tripped"] = list(dict.fromkeys([*self.blamed, *sorted(self.tripped)]))
        return result


class TokenSequence:
    """Steps bring its cache up to its `tokens`. The logits of the last then give the next."""

    # While it runs.
    cache: SequenceCache

    def __init__(self, request: Request, index: int, language: Language) -> None:
        self.request, self.index = request, index
        self.tokens = list(request.prompt)
        self.finish_reason: str | None = None
        wanted = request.wanted
        self._language = language
        self._stop_tokens = () if wanted.ignore_stop_tokens else language.stop_tokens
        self._sampler = Sampler(wanted, request.seed, index)
        # An answer in a chat is a text of its own, and a completion goes on from its prompt.
        before = () if wanted.messages else request.prompt
        self._transcript = Transcript(language.decode, before, wanted.stop)
        # How many of the transcript's texts and tokens have been streamed.
        self._streamed = 0, 0

    @property
    def unread(self) -> int:
        """How many of its tokens are not in its cache."""
        return len(self.tokens) - self.cache.length

    def extend(self, logits: Array) -> None:
        request, transcript = self.request, self._transcript
        token = self._sampler.choose(logits)
        self.tokens.append(token)
        request.completion_tokens += 1
        if not (is_stop_token := token in self._stop_tokens):
            transcript.add(token, self._score(logits, token))
        if is_stop_token or transcript.has_stopped or len(self.tokens) >= request.most_tokens:
            transcript.end()
            self.finish_reason = "stop" if is_stop_token or transcript.has_stopped else "length"
            request.choices[self.index] = msgpack.packb(self._choice(0, 0))

    def next_item(self) -> Fields | None:
        """What is new since the last call, if anything is."""
        item = self._choice(*self._streamed)
        self._streamed = len(self._transcript.texts), len(self._transcript.tokens)
        return item if item["text"] or item["tokens"] or self.finish_reason else None

    def _choice(self, first_text: int, first_token: int) -> Fields:
        choice = {
            "index": self.index,
            "text": "".join(self._transcript.texts[first_text:]),
            "tokens": self._transcript.tokens[first_token:],
            "finish_reason": self.finish_reason,
        }
        if self.request.wanted.logprobs is not None:
            choice["logprobs"] = self._transcript.scores[first_token:]
        return choice

    def _score(self, logits: Array, token: int) -> Fields | None:
        if (alternatives := self.request.wanted.logprobs) is None:
            return None
        own, *top = (
            {"token": other, "bytes": self._language.token_bytes(other), "logprob": logprob}
            for other, logprob in log_probabilities(logits, token, alternatives)
        )
        return own | {"top": top}
