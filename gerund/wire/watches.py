"""A watch: which of a model's tensors are checked on live traffic, and for what."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from gerund.errors import Code, GerundError
from gerund.wire.codec import Fields
from gerund.wire.conditions import Condition
from gerund.wire.drift import Baseline
from gerund.wire.messages import optional, required
from gerund.wire.selection import PATTERN_FIELDS, Selection

# A watch sees statistics, for as long as it lasts, and never holds the model up.
_SELECTION_FIELDS = (*PATTERN_FIELDS, "mode", "every")


@dataclass(frozen=True, slots=True)
class Watch:
    id: str
    model: str
    selection: Selection
    when: Condition | None
    # By tensor name. Empty unless it watches for drift.
    baselines: Mapping[str, Baseline] = field(default_factory=dict)

    @classmethod
    def from_wire(cls, given: Fields) -> Self:
        chosen = optional(given, "selection", dict) or {}
        when = optional(given, "when", str)
        baselines = {
            name: Baseline(int(requests), *map(float, figures))
            for name, (requests, *figures) in (optional(given, "baselines", dict) or {}).items()
        }
        for name, usual in baselines.items():
            if not (usual.requests > 0 and usual.mean_deviation > 0 and usual.spread_deviation > 0):
                raise GerundError(Code.INVALID_ARGUMENT, f"the baseline of {name!r} is {usual}")
        return cls(
            required(given, "id", str),
            required(given, "model", str),
            Selection.from_wire({key: chosen.get(key) for key in _SELECTION_FIELDS}),
            None if when is None else Condition(when),
            baselines,
        )

    def summary(self) -> Fields:
        """All but the baselines' figures."""
        return {
            "id": self.id,
            "model": self.model,
            "selection": {key: getattr(self.selection, key) for key in _SELECTION_FIELDS},
            "when": self.when.text if self.when else None,
            "baseline_requests": max((b.requests for b in self.baselines.values()), default=0),
        }

    def to_wire(self) -> Fields:
        return self.summary() | {"baselines": {n: list(b) for n, b in self.baselines.items()}}
