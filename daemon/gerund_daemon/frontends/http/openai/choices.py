"""How a chat and a completion each write a choice, whole or as the pieces of a stream."""

import math
from collections import Counter
from typing import Protocol

from gerund.wire.codec import Fields
from gerund.wire.generation import Choice, TokenScore

# What OpenAI writes for a token that cannot occur, since JSON has no infinity.
_IMPOSSIBLE = -9999.0


class ChoiceWriter(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, choice: Choice) -> Fields: ...

    def chunks(self, piece: Choice) -> list[Fields]: ...


class ChatWriter:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, scored: bool) -> None:
        self._scored = scored
        self._begun: set[int] = set()

    def whole(self, choice: Choice) -> Fields:
        message = {"role": "assistant", "content": choice.text, "refusal": None}
        return _entry(choice, self._scores(choice), choice.finish_reason, message=message)

    def chunks(self, piece: Choice) -> list[Fields]:
        """The role, the text and the reason to finish each have chunks of their own."""
        chunks = []
        if piece.index not in self._begun:
            self._begun.add(piece.index)
            chunks.append(_entry(piece, None, None, delta={"role": "assistant", "content": ""}))
        if piece.text or piece.logprobs:
            chunks.append(_entry(piece, self._scores(piece), None, delta={"content": piece.text}))
        if piece.finish_reason:
            chunks.append(_entry(piece, None, piece.finish_reason, delta={}))
        return chunks

    def _scores(self, choice: Choice) -> Fields | None:
        def written(score: TokenScore) -> Fields:
            return {"token": _name(score), "logprob": _logprob(score), "bytes": list(score.bytes)}

        content = [written(s) | {"top_logprobs": [*map(written, s.top)]} for s in choice.logprobs]
        return {"content": content, "refusal": None} if self._scored else None


class CompletionWriter:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, scored: bool) -> None:
        self._scored = scored
        # The characters that each choice's tokens have begun so far.
        self._offsets = Counter[int]()

    def whole(self, choice: Choice) -> Fields:
        scores = self._scores(choice) if self._scored else None
        return _entry(choice, scores, choice.finish_reason, text=choice.text)

    def chunks(self, piece: Choice) -> list[Fields]:
        return [self.whole(piece)] if piece.text or piece.logprobs or piece.finish_reason else []

    def _scores(self, choice: Choice) -> Fields:
        offsets = []
        for score in choice.logprobs:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += sum(byte >> 6 != 0b10 for byte in score.bytes)
        return {
            "tokens": [_name(score) for score in choice.logprobs],
            "token_logprobs": [_logprob(score) for score in choice.logprobs],
            # This API lists the chosen token among its alternatives, however unlikely it was.
            "top_logprobs": [
                {_name(other): _logprob(other) for other in (*score.top, score)}
                for score in choice.logprobs
            ],
            "text_offset": offsets,
        }


def _entry(choice: Choice, scores: Fields | None, reason: str | None, **content: object) -> Fields:
    return {"index": choice.index, **content, "logprobs": scores, "finish_reason": reason}


def _name(score: TokenScore) -> str:
    return score.bytes.decode(errors="backslashreplace")


def _logprob(score: TokenScore) -> float:
    return score.logprob if math.isfinite(score.logprob) else _IMPOSSIBLE
