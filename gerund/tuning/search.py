"""Chooses the operators that stay in float32; see docs/tuning.md."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from gerund.compiler.importer import import_model
from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph
from gerund.runtime.agreement import worst_output
from gerund.tuning.editing import Source, float32_bytes
from gerund.tuning.halves import Float16
from gerund.tuning.integers import Int8
from gerund.tuning.scheme import Candidate, Scheme
from gerund.tuning.trials import Trials, values_by_name

TARGETS = ("fp16", "int8")

_WIDEST_MARGIN = 0.5
# Ranking runs each operator on up to this many of the worst requests, within about so many runs.
_MOST_PROBES = 4
_RANKING_RUNS = 200
# How many kept operators are tried again in the narrow type.
_MOST_SECOND_CHANCES = 24
# How often the search aims lower, if the real conversion does worse than its trial.
_MOST_ATTEMPTS = 4
# A value beyond this is a mask's stand-in for infinity, and has no range to keep.
_MASK_MAGNITUDE = 1e30


@dataclass(frozen=True, slots=True)
class Kept:
    op_name: str
    op_type: str
    weight_bytes: int
    # The error in the outputs when it alone is converted, or None if it was kept for its range.
    effect: float | None
    # The largest magnitude among its tensors, if it was kept for that.
    peak: float | None


@dataclass(frozen=True, slots=True)
class Tuned:
    # None if no operator with weights can be converted within the tolerance.
    model: onnx.ModelProto | None
    # The largest over the requests and outputs; without a model, of the nearest attempt.
    error: float
    # With every operator converted.
    plain_error: float
    converted: int
    kept: Sequence[Kept]
    # The share of float32 weights that are narrow now.
    narrow_weights: float
    runs: int


def tune(
    source: Source,
    graph: Graph,
    target: str,
    requests: Sequence[Mapping[str, Array]],
    tolerance: float,
    margin: float | None,
    progress: Callable[[str], None],
) -> Tuned:
    """`graph` is the source's, imported. It aims `margin` of the tolerance below it."""
    if margin is None:
        # The fewer the requests, the less their worst says about the next.
        margin = min(_WIDEST_MARGIN, len(requests) ** -0.5)
    dtypes = {name: value.dtype for name, value in values_by_name(graph).items()}
    scheme: Scheme = Float16(source, dtypes) if target == "fp16" else Int8(source)
    if not scheme.candidates:
        message = f"the model has no float32 operator that can be converted to {target}"
        raise GerundError(Code.UNSUPPORTED, message)
    search = _Search(graph, scheme, requests, progress)
    aim = tolerance * (1 - margin)
    for attempt in range(_MOST_ATTEMPTS):
        converted = search.choose(aim)
        if not converted and attempt == 0 and margin:
            converted = search.choose(aim := tolerance)
        converted = converted or [search.most_harmless()]
        progress("Checking the converted model")
        model = scheme.convert(converted)
        error = search.error_of_model(model)
        if error <= tolerance or len(converted) == 1:
            break
        aim *= min(0.9, tolerance / error)
    weights = sum(a.nbytes for a in source.constants.values() if a.dtype == np.float32)
    return Tuned(
        model if error <= tolerance else None,
        error,
        search.plain_error,
        len(converted),
        search.kept(converted),
        1 - float32_bytes(model.graph.initializer) / weights if weights else 0.0,
        search.runs,
    )


class _Search:
    def __init__(
        self,
        graph: Graph,
        scheme: Scheme,
        requests: Sequence[Mapping[str, Array]],
        progress: Callable[[str], None],
    ) -> None:
        self.runs = 0
        self._all, self._requests, self._progress = scheme.candidates, requests, progress
        self._trials = Trials(graph, self._all)
        self._answers: list[dict[str, Array]] = []
        self._peaks = self._measure(scheme.largest)
        self._free = [candidate for candidate in self._all if candidate not in self._peaks]
        self._worthwhile = {c for c in self._all if c.weight_bytes} or set(self._all)
        self._effects: dict[Candidate, float] = {}
        # The latest error of each request. The worst are tried first, since one failure decides.
        self._errors = [0.0] * len(requests)
        progress("Trying a plain conversion")
        self.plain_error = self._error(self._all)
        self._free_error = self._error(self._free) if self._peaks else self.plain_error

    def choose(self, aim: float) -> list[Candidate]:
        """Those to convert. None are, unless that makes some weights narrow."""
        if self._free_error <= aim and not self._worthwhile.isdisjoint(self._free):
            return self._free
        ranked = self._ranked()

        def suffices(count: int) -> bool:
            self._progress(f"Trying with {count + len(self._peaks):,} operators in float32")
            return self._error(ranked[count:], aim) <= aim

        count = bisect_left(range(len(ranked)), True, key=suffices)
        converted = ranked[count:]
        # Errors do not simply add up, so some that were passed on the way may not be needed.
        for candidate in ranked[:count][::-1][:_MOST_SECOND_CHANCES]:
            if self._effects[candidate] <= aim:
                self._progress(f"Trying to convert {_name(candidate)} after all")
                if self._error([*converted, candidate], aim) <= aim:
                    converted.append(candidate)
        return [] if self._worthwhile.isdisjoint(converted) else converted

    def most_harmless(self) -> Candidate:
        """Of those that would make weights narrow."""
        return min(self._worthwhile, key=lambda c: (self._effects.get(c, math.inf), c.position))

    def error_of_model(self, model: onnx.ModelProto) -> float:
        """With each operator's result rounded to its type."""
        trials = Trials(import_model(model, None))
        self.runs += len(self._requests)
        pairs = zip(self._requests, self._answers, strict=True)
        return max(worst_output(trials.outputs(inputs), answer)[0] for inputs, answer in pairs)

    def kept(self, converted: Collection[Candidate]) -> list[Kept]:
        """Those that are out of range in the model's order, then the others by their effect."""
        order = [*self._peaks, *sorted(self._effects, key=self._effects.__getitem__, reverse=True)]
        return [
            Kept(_name(c), c.node.op_type, c.weight_bytes, self._effects.get(c), self._peaks.get(c))
            for c in order
            if c not in converted
        ]

    def _measure(self, largest: float) -> dict[Candidate, float]:
        """Take the float32 answers. Returns the operators with a tensor beyond `largest`."""
        values = self._trials.values
        names = {n for c in self._all for n in (*c.operands, *c.results) if n in values}
        peaks = dict.fromkeys(names if largest < math.inf else (), 0.0)
        for number, inputs in enumerate(self._requests, 1):
            self._progress(f"Running in float32: request {number:,} of {len(self._requests):,}")
            self.runs += 1
            try:
                known = self._trials.every_value(inputs)
            except GerundError as error:
                message = f"the float32 model fails on request {number:,} of those given: {error}"
                raise GerundError(error.code, message) from None
            self._answers.append(self._trials.outputs_from(known, ()))
            for name in peaks:
                array = known.get(values[name], values[name].constant if number == 1 else None)
                if array is not None:
                    sizes = np.abs(array)
                    peak = np.max(sizes, where=sizes < _MASK_MAGNITUDE, initial=0)
                    peaks[name] = max(peaks[name], float(peak))
        found = {c: max(peaks.get(n, 0) for n in (*c.operands, *c.results)) for c in self._all}
        return {candidate: peak for candidate, peak in found.items() if peak > largest}

    def _ranked(self) -> list[Candidate]:
        """By the error that each makes in the outputs when it alone is converted, largest first."""
        if not self._effects and self._free:
            probes = self._worst_first()[: min(_MOST_PROBES, _RANKING_RUNS // len(self._free) or 1)]
            self._effects = dict.fromkeys(self._free, 0.0)
            done, total = 0, len(probes) * len(self._free)
            for index in probes:
                known = self._trials.every_value(self._requests[index])
                for candidate in self._free:
                    self._progress(f"Ranking operators: run {(done := done + 1):,} of {total:,}")
                    outputs = self._trials.outputs_from(known, {candidate})
                    error = worst_output(outputs, self._answers[index])[0] / math.sqrt(len(probes))
                    self._effects[candidate] = math.hypot(self._effects[candidate], error)
            self.runs += total + len(probes)
        return sorted(self._free, key=self._effects.__getitem__, reverse=True)

    def _error(self, converted: Collection[Candidate], enough: float = math.inf) -> float:
        """The largest over the requests, or the first that passes `enough`."""
        chosen = set(converted)
        for index in self._worst_first():
            self.runs += 1
            outputs = self._trials.outputs(self._requests[index], chosen)
            self._errors[index] = worst_output(outputs, self._answers[index])[0]
            if self._errors[index] > enough:
                return self._errors[index]
        return max(self._errors)

    def _worst_first(self) -> list[int]:
        return sorted(range(len(self._errors)), key=self._errors.__getitem__, reverse=True)


def _name(candidate: Candidate) -> str:
    node = candidate.node
    return node.name or f"{node.op_type}_{node.output[0]}"
