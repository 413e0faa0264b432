"""`/v1/completions` and `/v1/chat/completions`, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Buffer, Fields
from gerund.wire.generation import Choice, unpack_choices
from gerund_daemon.frontends.http.json_bodies import read_json, write_json
from gerund_daemon.frontends.http.messages import (
    EVENT_STREAM,
    JSON,
    Pieces,
    Request,
    Response,
    error_response,
)
from gerund_daemon.frontends.http.openai.choices import ChoiceWriter
from gerund_daemon.frontends.http.openai.errors import error_body
from gerund_daemon.frontends.http.openai.models import find_model
from gerund_daemon.frontends.http.openai.requests import Asked, naming_prompt
from gerund_daemon.models.gateway import Gateway
from gerund_daemon.serving.answers import Answer

# Events that are ready together leave in one write, up to about this many bytes.
_BURST_BYTES = 16 << 10
# Choices of more bytes than this, as with many scores, are written in a thread.
_LIGHT_BYTES = 16 << 10


async def complete(
    gateway: Gateway,
    read: Callable[[Fields], Asked],
    make_writer: Callable[[bool], ChoiceWriter],
    request: Request,
) -> Response:
    asked = await read_json(request, read)
    request.drop_body()
    # Each prompt has a claim of its own from here.
    request.claim.settle(0)
    completion = _Completion(gateway, asked, make_writer(asked.calls[0].logprobs is not None))
    headers = {"x-request-id": completion.id}
    if asked.calls[0].stream:
        headers |= {"content-type": EVENT_STREAM, "cache-control": "no-cache"}
        return Response(headers=headers, stream=completion.events())
    return Response([await completion.whole()], headers | {"content-type": JSON})


class _Completion:
    def __init__(self, gateway: Gateway, asked: Asked, writer: ChoiceWriter) -> None:
        self._gateway, self._asked, self._writer = gateway, asked, writer
        self._model = find_model(gateway.manager, asked.model)
        # Also its name in logs, dumps and overflow reports.
        self.id = f"{writer.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    async def whole(self) -> bytes:
        with self._started() as answers:
            outcomes = []
            for prompt, answer in enumerate(answers):
                with naming_prompt(prompt, len(answers)):
                    outcomes.append(await answer.result())
            if sum(len(payload) for _, payload in outcomes) <= _LIGHT_BYTES:
                return json.dumps(self._body(outcomes, None)).encode()
            return await write_json(lambda: self._body(outcomes, _unless_cancelled))

    async def events(self) -> Pieces:
        """Nothing leaves before the first token, so that a refusal still gets its status."""
        begun, results = False, []
        try:
            with self._started() as answers:
                for prompt, answer in enumerate(answers):
                    burst = b""
                    with naming_prompt(prompt, len(answers)):
                        async for item, _ in answer:
                            for chunk in self._writer.chunks(self._choice(prompt, item)):
                                burst += self._chunk([chunk])
                            if burst and (not answer.has_items or len(burst) >= _BURST_BYTES):
                                begun = True
                                yield burst
                                burst = b""
                    results.append((await answer.result())[0])
        except GerundError as error:
            if not begun:
                raise
            yield _event(error_body(error, error_response(error).status))
            return
        usage = self._chunk([], _usage(results)) if self._asked.stream_usage else b""
        yield usage + b"data: [DONE]\n\n"

    @contextmanager
    def _started(self) -> Iterator[list[Answer]]:
        """All prompts generate at once. Leaving cancels what is left of them."""
        with ExitStack() as stack:
            answers = []
            for index, call in enumerate(self._asked.calls):
                name = f"{self.id}-{index}" if index else self.id
                claim = stack.enter_context(self._gateway.claim())
                answers.append(
                    stack.enter_context(self._gateway.generate(self._model, call, claim, name))
                )
            yield answers

    def _choice(self, prompt: int, given: Fields) -> Choice:
        choice = Choice.from_wire(given)
        first = prompt * self._asked.calls[0].n
        return replace(choice, index=first + choice.index) if first else choice

    def _body(
        self, outcomes: Sequence[tuple[Fields, Buffer]], hook: Callable[[Fields], Fields] | None
    ) -> Fields:
        choices = [
            self._writer.whole(self._choice(prompt, choice))
            for prompt, (_, payload) in enumerate(outcomes)
            for choice in unpack_choices(payload, hook)
        ]
        usage = _usage([result for result, _ in outcomes])
        return self._envelope(self._writer.whole_object, choices) | {"usage": usage}

    def _chunk(self, choices: list[Fields], usage: Fields | None = None) -> bytes:
        chunk = self._envelope(self._writer.chunk_object, choices)
        return _event(chunk | {"usage": usage} if self._asked.stream_usage else chunk)

    def _envelope(self, kind: str, choices: list[Fields]) -> Fields:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self._model,
            "choices": choices,
        }


def _unless_cancelled(fields: Fields) -> Fields:
    """Unpacking lets go of the interpreter lock, and can be stopped, only in such a callback."""
    trio.from_thread.check_cancelled()
    return fields


def _usage(results: Sequence[Fields]) -> Fields:
    keys = ("prompt_tokens", "cached_tokens", "completion_tokens")
    prompt, cached, completion = (sum(result[key] for result in results) for key in keys)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def _event(data: Fields) -> bytes:
    return b"data: %s\n\n" % json.dumps(data).encode()
