"""One tensor in one step, with its statistics in the steps around it."""

from collections.abc import Sequence

import trio

from gerund.errors import GerundError
from gerund.wire.codec import Fields
from gerund.wire.records import Record
from gerund_client.cli.debug import wording
from gerund_client.ui.history import Step
from gerund_client.ui.pictures import Cut, cut_texts, picture, read_cut, usual_cut
from gerund_client.ui.spelling import Speller

TOKEN_IDS = "input_ids"
_MOST_PLOTTED = 100


class TensorPanel:
    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        # The picture that was made last, and of which record and slice.
        self._drawn: tuple[Record, Cut, Fields] | None = None

    async def describe(
        self, step: Step, name: str, slice_text: str, steps: Sequence[Step], *, is_image: bool
    ) -> Fields:
        record = step.record_of(name)
        assert record
        stats = record.stats
        return {
            "step": step.id,
            "type": wording.type_text(record),
            "recomputed": record.recomputed,
            "pass": ", ".join(map(str, record.iteration)),
            "stats": wording.stats_cells(record),
            "histogram": stats and stats.histogram and [stats.min, stats.max, stats.histogram],
            "series": _series(name, step, steps),
            "kept": record.array is not None,
            **await self._values(step, record, slice_text, steps, is_image),
        }

    async def _values(
        self, step: Step, record: Record, slice_text: str, steps: Sequence[Step], is_image: bool
    ) -> Fields:
        if record.array is None or not record.array.size:
            return {}
        shape, is_attention = record.shape, record.op_type == "Softmax" and len(record.shape) > 2
        cut = usual_cut(shape, is_attention=is_attention, is_image=is_image)
        problem = ""
        try:
            cut = read_cut(slice_text, shape) if slice_text else cut
        except GerundError as error:
            problem = error.message
        if not self._drawn or self._drawn[:2] != (record, cut):
            self._drawn = record, cut, await trio.to_thread.run_sync(picture, record.array, cut)
        # Tokens are not kept with it, since a busy worker may spell them only the next time.
        drawn = self._drawn[2].copy()
        names = [f"axis {axis}" for axis in range(len(shape))]
        if is_attention and len(shape) <= 4:
            names[-2:] = "query", "key"
        if len(shape) == 4 and (is_attention or is_image):
            names = ["batch", *(("head", *names[2:]) if is_attention else ("channel", "y", "x"))]
        labels = _tokens_by_axis(step, steps, shape, cut, is_attention)
        for side in ("rows", "columns") if drawn["kind"] == "map" else ():
            span = drawn[side]
            if span["block"] == 1 and (tokens := labels.get(span["axis"])):
                shown = tokens[span["start"] :][: span["size"]]
                drawn[side] = span | {"tokens": await self._speller.spell(step.model, shown)}
        axes = zip(names, shape, cut_texts(cut, shape), strict=True)
        return {
            "picture": drawn,
            "axes": [{"name": name, "size": size, "cut": text} for name, size, text in axes],
            "problem": problem,
        }


def _series(name: str, shown: Step, steps: Sequence[Step]) -> list[Fields]:
    measured = [(s, r.stats) for s in steps if (r := s.record_of(name)) and r.stats]
    until = sum(step.envelope.time <= shown.envelope.time for step, _ in measured)
    start = max(0, min(until - _MOST_PLOTTED // 2, len(measured) - _MOST_PLOTTED))
    return [
        {"step": step.id, "min": stats.min, "max": stats.max, "mean": stats.mean}
        for step, stats in measured[start : start + _MOST_PLOTTED]
    ]


def _tokens_by_axis(
    step: Step, steps: Sequence[Step], shape: Sequence[int], cut: Cut, is_attention: bool
) -> dict[int, Sequence[int | None]]:
    """None is a token from a step that was not seen."""
    if len(shape) < 3:
        return {}
    queries: Sequence[int | None] = step.envelope.tokens
    keys = queries
    if queries:
        sequence = step.envelope.request_ids, step.envelope.choice
        known = {
            place: token
            for other in (earlier.envelope for earlier in (*steps, step))
            if (other.request_ids, other.choice) == sequence
            for place, token in enumerate(other.tokens, other.position)
        }
        keys = [known.get(place) for place in range(step.end)]
    elif (given := step.tensors.get(TOKEN_IDS)) and given.array is not None:
        row = cut[0] if isinstance(cut[0], int) else 0 if shape[0] == 1 else None
        if given.array.ndim == 2 and len(given.array) == shape[0] and row is not None:
            keys = queries = given.array[row].tolist()
    last = len(shape) - 1
    wanted = {last - 1: queries, last: keys} if is_attention else {last - 1: queries, 1: queries}
    return {axis: tokens for axis, tokens in wanted.items() if len(tokens) == shape[axis]}
