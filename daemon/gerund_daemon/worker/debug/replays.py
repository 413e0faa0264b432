"""Runs recorded requests beside the traffic. No subscriber sees them, and no variable changes."""

from collections.abc import Iterator

import numpy as np

from gerund.graph import Array
from gerund.runtime.agreement import as_doubles, relative_distance, worst_output
from gerund.runtime.debug.watchlist import dump_run
from gerund.runtime.model import LoadedModel
from gerund.wire.codec import Fields
from gerund.wire.drift import Moments
from gerund.wire.exchanges import Exchange
from gerund.wire.records import INPUT, Record
from gerund.wire.selection import Selection
from gerund_daemon.worker.debug.triage import Emit

_SKETCH_LENGTH = 64
# Masks differ between types: -1e4, -65504, -3.4e38 and -inf all mean the same.
_MASKED_BELOW = -5000.0
# Errors under this part of the tolerance count as alike.
_NOISE = 0.01


class Replays:
    def __init__(self, model: LoadedModel, emit: Emit) -> None:
        self._model, self._emit = model, emit

    def answer(self, op: str, exchange: Exchange, fields: Fields) -> Fields:
        if op == "locate":
            return self._locate(exchange, fields["sketches"], fields["tolerance"])
        if op == "sketch":
            return {"sketches": {key: s.tobytes() for key, _, s in self._sketches(exchange)}}
        if op == "measure":
            return self._measure(exchange, Selection.from_wire(fields["selection"]))
        return self._check(exchange)

    def _measure(self, exchange: Exchange, selection: Selection) -> Fields:
        """What a baseline takes from this request."""
        moments: dict[str, Moments | None] = {}
        for record in self._records(exchange, selection):
            if record.stats:
                moments.setdefault(record.tensor_name, Moments.of(record))
        return {"moments": {name: list(found) for name, found in moments.items() if found}}

    def _check(self, exchange: Exchange) -> Fields:
        """How far this model's answer lies from the recorded one."""
        result = self._model.run(
            exchange.inputs,
            outputs=list(exchange.outputs),
            seed=exchange.seed,
            variables=self._variables(exchange),
        )
        error, output = worst_output(result.outputs, exchange.outputs)
        return {"error": error, "output": output, "request_ids": list(exchange.request_ids)}

    def _locate(self, exchange: Exchange, sketches: Fields, tolerance: float) -> Fields:
        """The operator at which this model parts from the one that made the sketches, if any.

        A fault may pass the tolerance only some operators later, so this is where the error grows
        most on its way there.
        """
        culprit: Fields = {}
        inherited, growth = tolerance * _NOISE, 0.0
        for key, record, sketch in self._sketches(exchange):
            if key not in sketches:
                continue
            theirs = np.frombuffer(sketches[key])
            alike = sketch[0] == theirs[0] and sketch[1] == theirs[1]
            error = relative_distance(sketch[2:], theirs[2:]) if alike else np.inf
            if error > inherited * growth:
                culprit = {"op_name": record.op_name, "op_type": record.op_type, "error": error}
                growth = error / inherited
            inherited = max(inherited, error)
            if error > tolerance:
                break
        return culprit if growth > 1 else {}

    def _records(self, exchange: Exchange, selection: Selection) -> Iterator[Record]:
        variables = self._variables(exchange)
        for record in dump_run(self._model, exchange.inputs, selection, exchange.seed, variables):
            # Recomputing every value takes many runs' time, which must not pass the run limit.
            if record.recomputed:
                self._emit({"between_runs": True}, ())
            yield record

    def _sketches(self, exchange: Exchange) -> Iterator[tuple[str, Record, Array]]:
        signs = np.empty(0, np.int8)
        for record in self._records(exchange, Selection(ops=["*"], data="tensor")):
            array = record.array
            if array is None or array.dtype.hasobject or record.op_type == INPUT:
                continue
            values = as_doubles(array)
            if len(signs) < len(values):
                # A longer draw begins as a shorter one does, so all workers use the same signs.
                draws = np.random.default_rng(0).random(len(values), np.float32)
                signs = np.where(draws < 0.5, np.int8(1), np.int8(-1))
            sketch = _sketch(values, signs[: len(values)], masked=record.masked)
            yield f"{record.tensor_name}{list(record.iteration)}", record, sketch

    def _variables(self, exchange: Exchange) -> dict[str, Array]:
        """Copies of the model's own, with the recorded values where those fit."""
        variables = {}
        for name, own in self._model.snapshot_variables().items():
            saved = exchange.variables.get(name, own)
            fits = saved.shape == own.shape and saved.dtype == own.dtype
            variables[name] = (saved if fits else own).copy()
        return variables


def _sketch(values: Array, signs: Array, *, masked: bool) -> Array:
    """The size, the count of NaN and Inf, and sums with random signs.

    Two tensors' sums lie about as far apart as the tensors do, wherever in them the difference is.
    """
    if masked:
        values[values < _MASKED_BELOW] = 0
    spoilt = ~np.isfinite(values)
    values[spoilt] = 0
    rows = np.pad(values * signs, (0, -len(values) % _SKETCH_LENGTH)).reshape(-1, _SKETCH_LENGTH)
    return np.concatenate([[len(values), spoilt.sum()], rows.sum(axis=0)])
