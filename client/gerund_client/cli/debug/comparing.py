"""Runs one request on two sides, and finds the operator at which they part."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph, Node, Value
from gerund.graph.dtypes import HALF_TYPES
from gerund.runtime.debug.diagnosis import spared_by_fusion
from gerund.wire.records import INPUT, Record
from gerund_client.cli.debug import wording
from gerund_client.cli.debug.activations import match_activations
from gerund_client.cli.debug.attribution import Attribution
from gerund_client.cli.debug.differences import RANDOM, Difference, difference
from gerund_client.cli.debug.effects import Effects
from gerund_client.cli.debug.padding import Padding
from gerund_client.cli.debug.report_folder import Start
from gerund_client.cli.debug.sides import Activations, Engine, Side
from gerund_client.cli.text import counted

# Errors up to this are float32's rounding, and not worth running an operator twice more.
_SMALLEST_ATTRIBUTED = 1e-4
# An operator is passed over if another makes this many times its error.
_OUTWEIGHED = 2
# Each costs a run of the rest of the model in numpy.
_MOST_EFFECTS = 64


@dataclass(frozen=True, slots=True)
class Comparison:
    title: str
    reference: str
    tolerance: float
    tensors: Sequence[Difference]
    # Tensors whose name only this side has.
    unmatched: int
    # Of PyTorch's activations, those that the graph has no tensor for.
    unmatched_modules: Sequence[str] = ()
    # Why the overflow guard or `--fp16-risk` may name another operator.
    note: str = ""

    @property
    def makers(self) -> list[Difference]:
        """The operators that make an error of their own, the most harmful first."""
        makers = (t for t in self.tensors if t.own_error and t.problem != RANDOM)
        return sorted(makers, key=lambda t: (t.effect or 0, t.own_error), reverse=True)

    @property
    def first(self) -> Difference | None:
        """The operator to blame, if any tensor diverges."""
        diverging = [tensor for tensor in self.tensors if tensor.diverges]
        if harmful := [tensor for tensor in diverging if tensor.effect]:
            return max(harmful, key=lambda tensor: tensor.effect or 0)
        if origins := [tensor for tensor in diverging if tensor.is_origin]:
            most = max(tensor.own_error or 0 for tensor in origins)
            return next(tensor for tensor in origins if _weight(tensor) * _OUTWEIGHED >= most)
        return (self.makers or diverging)[0] if diverging else None

    @property
    def worst(self) -> Difference:
        return max(self.tensors, key=lambda t: (t.problem != RANDOM, t.relative_l2))

    @property
    def verdict(self) -> str:
        if not (first := self.first):
            worst = self.worst
            return (
                f"No operator diverges; the largest relative L2 is {worst.relative_l2:.3g}, "
                f"at {worst.operator}"
            )
        error = f"relative L2 {first.relative_l2:.3g}"
        if first.own_error is not None:
            error += f", its own {first.own_error:.3g}"
        error = first.problem or "; ".join(filter(None, (error, first.remark)))
        if not first.is_origin and any(tensor.problem == RANDOM for tensor in self.tensors):
            return "No operator diverges by itself, but the sides drew different random numbers"
        if not first.is_origin and first.own_error:
            return f"Small errors add up; the largest is made by {first.operator} ({error})"
        if first.effect:
            return (
                f"Of {sum(t.is_origin for t in self.tensors):,} operators that diverge by "
                f"themselves, the most harmful is {first.operator} ({error}); its error alone "
                f"moves the outputs by {first.effect:.3g}"
            )
        earlier = sum(t.is_origin for t in self.tensors[: self.tensors.index(first)])
        passed = f"; far smaller errors start in {counted(earlier, 'earlier operator')}"
        return f"First to diverge: {first.operator} ({error}){passed * bool(earlier)}"

    @property
    def extent(self) -> str:
        diverging = sum(tensor.diverges for tensor in self.tensors)
        text = f"{diverging:,} of {counted(len(self.tensors), 'tensor')} beyond {self.tolerance:g}"
        return text + f"; {self.unmatched:,} more have no counterpart" * bool(self.unmatched)


def _weight(tensor: Difference) -> float:
    """An error that may be inherited, or that lies in indices, cannot be judged by its size."""
    return math.inf if tensor.own_error is None or tensor.mismatches else tensor.own_error


def compare(
    ours: Side,
    theirs: Side,
    inputs: Mapping[str, Array],
    start: Start,
    tolerance: float,
    mask: str | None = None,
) -> Comparison:
    """`mask` names an input whose zeros mark the positions to leave out."""
    engine = next((side for side in (ours, theirs) if isinstance(side, Engine)), None)
    graph = engine.compiled.source if engine else Graph()
    declared = next((value for value in graph.inputs if value.name == mask), None)
    padding = Padding(mask, inputs, declared) if mask else None
    records = _by_label(ours.records(inputs, start))
    reference = _arrays(_by_label(theirs.records(inputs, start)))
    lost: list[str] = []
    if isinstance(theirs, Activations):
        saved = {name: array for name, array in reference.items() if name not in inputs}
        reference, lost = match_activations(graph, _arrays(records), saved)
    if not (shared := [record for name, record in records.items() if name in reference]):
        kind = "module" if isinstance(theirs, Activations) else "tensor"
        raise GerundError(Code.INVALID_ARGUMENT, f"the two sides have no {kind}'s name in common")
    arrays = {**graph.defaults, **inputs, **_arrays(records)}
    gauge = _Gauge(graph, arrays, reference, start.seed, tolerance, padding)
    tensors = _nested(list(map(gauge.measure, shared)), graph)
    origins = sorted((t for t in tensors if t.is_origin), key=_weight, reverse=True)
    if isinstance(theirs, Engine) and len(origins) > 1 and math.isfinite(_weight(origins[0])):
        source = theirs.compiled.source
        effects = Effects(source, {**source.defaults, **inputs, **reference}, start.seed)
        found = {t.tensor_name: gauge.effect(t, effects) for t in origins[:_MOST_EFFECTS]}
        if None not in found.values():
            tensors = [replace(t, effect=found.get(t.tensor_name)) for t in tensors]
    unmatched = len(records) - len(shared)
    comparison = Comparison(ours.title, theirs.title, tolerance, tensors, unmatched, lost)
    if (first := comparison.first) and first.problem and isinstance(ours, Engine):
        return replace(comparison, note=_range_note(graph, records, first))
    return comparison


def _range_note(graph: Graph, records: Mapping[str, Record], blamed: Difference) -> str:
    for node in takewhile(lambda node: node.name != blamed.op_name, graph.nodes()):
        for value in filter(None, node.outputs):
            record = records.get(value.name)
            # A recomputed value comes in float32 only if it does not fit its own type.
            is_wide = record and record.dtype == "float32" and not record.masked
            if is_wide and value.dtype in HALF_TYPES:
                return spared_by_fusion(value)
    return ""


class _Gauge:
    """Measures the tensors of one request. Both sides' arrays are by name."""

    def __init__(
        self,
        graph: Graph,
        ours: Mapping[str, Array],
        theirs: Mapping[str, Array],
        seed: int,
        tolerance: float,
        padding: Padding | None,
    ) -> None:
        self._ours, self._theirs, self._tolerance, self._padding = ours, theirs, tolerance, padding
        known = {value: ours[value.name] for value in graph.values() if value.name in ours}
        self._values = {v.name: _counterpart(v, ours, theirs) for v in known if v.name in theirs}
        wanted = {value: theirs[name] for name, value in self._values.items()}
        self._attribution = Attribution(graph, known, wanted, seed)

    def measure(self, record: Record) -> Difference:
        name = wording.label(record)
        value, theirs = self._values.get(name), self._theirs[name]
        ours = self._ours[value.name if value else name]
        found = self._difference(record, value, ours, theirs)
        if not found.diverges and found.relative_l2 <= _SMALLEST_ATTRIBUTED:
            return found
        corrected = self._attribution.on_their_inputs(value) if value else None
        if corrected is None:
            return replace(found, is_origin=found.diverges)
        own = self._difference(record, value, corrected, theirs)
        return replace(
            found,
            own_error=_size(own),
            inherited_error=_size(self._difference(record, value, ours, corrected)),
            is_origin=found.diverges and own.diverges,
        )

    def effect(self, origin: Difference, effects: Effects) -> float | None:
        name = origin.tensor_name
        corrected = self._attribution.on_their_inputs(self._values[name])
        outputs = None if corrected is None else effects.outputs_with(name, corrected)
        if outputs is None:
            return None
        found = (
            self._difference(Record("tensor"), value, array, effects.exact[value])
            for value, array in outputs.items()
        )
        return max(map(_size, found), default=0.0)

    def _difference(
        self, record: Record, value: Value | None, ours: Array, theirs: Array
    ) -> Difference:
        kept = self._padding.kept(ours.shape, value) if self._padding else None
        return difference(record, ours, theirs, self._tolerance, kept)


def _arrays(records: Mapping[str, Record]) -> dict[str, Array]:
    return {name: record.array for name, record in records.items() if record.array is not None}


def _size(found: Difference) -> float:
    return math.inf if found.problem and found.diverges else found.relative_l2


def _by_label(records: Iterable[Record]) -> dict[str, Record]:
    """A tensor may be in a dump as an input too, but it speaks for the operator that made it."""
    found: dict[str, Record] = {}
    for record in records:
        if record.array is not None:
            found.setdefault(wording.label(record), record)
    return found


def _counterpart(value: Value, ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Value:
    """The value, or what it is after a QuantizeLinear and a DequantizeLinear that only we have.

    Quantisers drop a Relu whose work the rounding does, and give its name to the value before it.
    """
    later = value
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        users = later.consumers
        if not users or any(n.op_type != op_type or n.inputs[0] is not later for n in users):
            return value
        later = users[0].output
    return later if later.name in ours and later.name not in theirs else value


def _nested(tensors: list[Difference], graph: Graph) -> list[Difference]:
    """With the tensors of each If, Loop or Scan just before it, and innocent if it is."""
    holders: dict[str, tuple[int, Node]] = {}
    for position, node in enumerate(graph.nodes()):
        inside = (inner for subgraph in node.subgraphs for inner in subgraph.walk())
        holders.update((member.name, (position, node)) for member in (*inside, node))
    if not all(t.op_name in holders or t.op_type == INPUT for t in tensors):
        return tensors
    guilty = {t.op_name for t in tensors if t.is_origin}
    innocent = {t.op_name for t in tensors if t.inherited_error} - guilty
    placed = []
    for tensor in tensors:
        position, holder = holders.get(tensor.op_name, (-1, None))
        is_excused = holder is not None and holder.name in innocent
        placed.append((position, replace(tensor, is_origin=False) if is_excused else tensor))
    return [tensor for _, tensor in sorted(placed, key=lambda pair: pair[0])]
