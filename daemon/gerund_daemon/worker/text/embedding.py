"""Turns a batch of `embed` frames into their answers. Texts of any request may share a run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Fields, Frame
from gerund.wire.embedding import pack_vectors, unpack_texts
from gerund.wire.messages import failure
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit
from gerund_daemon.worker.inference import Answer, Inference
from gerund_daemon.worker.text.encoder import Encoder, Tokens
from gerund_daemon.worker.text.language import ModelLanguage

# OpenAI's limit too. It keeps one request well inside the run limit for a small model.
_MOST_TOKENS = 300_000


@dataclass(slots=True)
class _Request:
    id: str
    texts: list[Tokens] = field(default_factory=list)
    vectors: dict[int, Array] = field(default_factory=dict)
    tripped: list[str] = field(default_factory=list)
    error: GerundError | None = None

    def fail(self, error: Exception) -> None:
        log_or_exit(error)
        self.error = as_gerund_error(error)


# A request, and the index of one of its texts.
_Row: TypeAlias = tuple[_Request, int]


class Embedder:
    """`between_runs` may raise `GerundError` to end a batch that nobody waits for."""

    def __init__(
        self,
        model: LoadedModel,
        language: ModelLanguage,
        inference: Inference,
        between_runs: Callable[[], None],
    ) -> None:
        self._encoder = Encoder(model, language.settings, language.tokenizer)
        self._model, self._inference, self._between_runs = model, inference, between_runs

    def answers(self, batch: Sequence[Frame]) -> list[Answer]:
        started = time.perf_counter()
        requests = [self._read(frame) for frame in batch]
        rows = [(r, index) for r in requests if not r.error for index in range(len(r.texts))]
        groups = self._encoder.groups([len(request.texts[i].ids) for request, i in rows])
        for number, group in enumerate(groups):
            if number:
                self._between_runs()
            self._embed([rows[index] for index in group])
        # The daemon counts a run by its answers, and starts afresh after a failure.
        together = 1 if any(request.error for request in requests) else len(requests)
        facts = {"compute_time": time.perf_counter() - started, "batch_size": together}
        return [_answer(request, facts, self._model.plan_cache()) for request in requests]

    def _read(self, frame: Frame) -> _Request:
        request, total = _Request(frame.header["request_id"]), 0
        try:
            for index, text in enumerate(unpack_texts(frame.payload, frame.header["count"])):
                request.texts.append(tokens := self._encoder.tokens(text))
                if tokens.truncated and not frame.header["truncate"]:
                    limit = f"the model's limit of {self._encoder.max_tokens} tokens"
                    raise GerundError(Code.INVALID_ARGUMENT, f"text {index} is past {limit}")
                if (total := total + len(tokens.ids)) > _MOST_TOKENS:
                    message = f"the texts have over {_MOST_TOKENS:,} tokens; send fewer at once"
                    raise GerundError(Code.INVALID_ARGUMENT, message)
        except Exception as error:
            request.fail(error)
        return request

    def _embed(self, rows: Sequence[_Row]) -> None:
        """A run that fails or trips the guard is repeated text by text, to blame the right one."""
        if len(rows) > 1:
            try:
                if not self._fill(rows):
                    return
            except Exception as error:
                log_or_exit(error)
        for request, index in rows:
            try:
                if not request.error:
                    request.tripped += self._fill([(request, index)])
            except Exception as error:
                request.fail(error)

    def _fill(self, rows: Sequence[_Row]) -> Sequence[str]:
        """Give the rows their vectors, and return where the guard tripped."""
        texts, output = [request.texts[i].ids for request, i in rows], self._encoder.output
        request_ids = [request.id for request, _ in rows]
        result = self._inference.run(self._encoder.inputs(texts), [output], None, request_ids)
        vectors = self._encoder.vectors(result.outputs[output], list(map(len, texts)))
        for (request, index), vector in zip(rows, vectors, strict=True):
            request.vectors[index] = vector
        return result.tripped


def _answer(request: _Request, facts: Fields, plan_cache: Fields) -> Answer:
    if request.error:
        return failure(None, request.error), ()
    result = facts | {
        "tokens": [len(text.ids) for text in request.texts],
        "truncated": [index for index, text in enumerate(request.texts) if text.truncated],
    }
    if request.tripped:
        result["tripped"] = list(dict.fromkeys(request.tripped))
    vectors = np.stack([request.vectors[index] for index in range(len(request.texts))])
    return {"result": result, "plan_cache": plan_cache}, [pack_vectors(vectors)]
