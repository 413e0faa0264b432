"""Runs pieces together, and narrows a run that goes wrong down to one token of one request."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gerund.errors import GerundError
from gerund.graph import Array
from gerund.runtime.decoding import Decoder, StepResult
from gerund.wire.records import Span
from gerund_daemon.worker.debug.decoder_runs import DecoderRun, DecoderRuns
from gerund_daemon.worker.faults import as_gerund_error, log_or_exit
from gerund_daemon.worker.generation.requests import TokenSequence
from gerund_daemon.worker.generation.schedule import Piece

# The logits of the piece's last token if they were wanted, or why the sequence cannot go on.
Outcome: TypeAlias = tuple[TokenSequence, Array | GerundError | None]


class Stepper:
    def __init__(self, decoder: Decoder, runs: DecoderRuns) -> None:
        self._decoder, self._runs = decoder, runs

    def advance(self, pieces: Sequence[Piece], *, logits: bool) -> list[Outcome]:
        # Requests that are known to trip the guard run apart, so that they hide nobody's overflow.
        groups: dict[frozenset[str], list[Piece]] = {}
        for piece in pieces:
            groups.setdefault(piece.sequence.request.tripped, []).append(piece)
        return [outcome for group in groups.values() for outcome in self._advance(group, logits)]

    def _advance(self, pieces: Sequence[Piece], logits: bool) -> Iterator[Outcome]:
        run = self._runs.begin(list(map(_span, pieces)))
        if (run.is_shared or len(pieces) == 1) and (result := self._try(pieces, run, logits)):
            for index, (sequence, _) in enumerate(pieces):
                yield sequence, result.logits[index][-1] if logits else None
        elif len(pieces) > 1:
            for piece in pieces:
                yield from self._advance([piece], logits)
        elif (length := pieces[0].length) > 1:
            sequence = pieces[0].sequence
            (outcome,) = self._advance([Piece(sequence, length // 2)], False)
            if outcome[1] is None:
                (outcome,) = self._advance([Piece(sequence, length - length // 2)], logits)
            yield outcome
        else:
            yield pieces[0].sequence, self._examine(pieces[0], logits)

    def _try(self, pieces: Sequence[Piece], run: DecoderRun, logits: bool) -> StepResult | None:
        """A run that fails, or trips the guard in a new place, leaves no trace."""
        try:
            result = self._step(pieces, run, logits)
        except (GerundError, MemoryError) as error:
            log_or_exit(error)
            return None
        if pieces[0].sequence.request.tripped.issuperset(result.tripped):
            run.accept()
            return result
        for sequence, length in pieces:
            sequence.cache.truncate(sequence.cache.length - length)
        return None

    def _examine(self, piece: Piece, logits: bool) -> Array | GerundError | None:
        """Run one token with its real past as inputs, so that a report of it can be replayed."""
        request, run = piece.sequence.request, self._runs.begin([_span(piece)], share=False)
        try:
            result = self._step([piece], run, logits)
        except (GerundError, MemoryError) as error:
            log_or_exit(error)
            run.judge()
            return as_gerund_error(error)
        request.tripped |= set(result.tripped)
        for verdict in run.judge():
            request.blamed.append(verdict.op_name)
            request.explanation = request.explanation or verdict.explanation
        return result.logits[0][-1] if logits else None

    def _step(self, pieces: Sequence[Piece], run: DecoderRun, logits: bool) -> StepResult:
        work = [(p.sequence.cache, span.tokens) for p, span in zip(pieces, run.spans, strict=True)]
        return self._decoder.step(work, share=run.is_shared, run=run.run_model, logits=logits)


def _span(piece: Piece) -> Span:
    sequence, start = piece.sequence, piece.sequence.cache.length
    tokens = sequence.tokens[start : start + piece.length]
    return Span(sequence.request.id, tokens, start, sequence.index)
