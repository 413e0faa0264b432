"""The recent steps that pages have seen, so that they can go back to one."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gerund.wire.records import Record, TaskTime

MOST_STEPS = 400
_MOST_BYTES = 128 << 20
# About what Python spends on a record or a task's time, beyond an array.
_RECORD_BYTES = 900


class Served(NamedTuple):
    """One version of a model."""

    name: str
    checksum: str


@dataclass(eq=False, slots=True)
class Step:
    """What any subscription got from one run. Records are by their tensors' names."""

    model: Served
    # Any of its records, or a report's: each has the time, the requests and the tokens.
    envelope: Record
    statistics: dict[str, Record] = field(default_factory=dict)
    # These have arrays and histograms.
    tensors: dict[str, Record] = field(default_factory=dict)
    tasks: Sequence[TaskTime] = ()
    size: int = 0

    @property
    def id(self) -> str:
        """Subscriptions number a step differently, but agree on its time."""
        return f"{self.envelope.time:.6f}"

    @property
    def end(self) -> int:
        """How long its sequence is after it, while generating."""
        return self.envelope.position + len(self.envelope.tokens)

    def record_of(self, tensor: str) -> Record | None:
        return self.tensors.get(tensor) or self.statistics.get(tensor)


class History:
    """Shared by all pages, so a reload loses nothing. The oldest steps of any model go first."""

    def __init__(self) -> None:
        self._steps = deque[Step]()

    def steps(self, model: Served) -> list[Step]:
        found = (step for step in self._steps if step.model == model)
        return sorted(found, key=lambda step: step.envelope.time)

    def add(self, model: Served, end: Record, records: Iterable[Record]) -> None:
        known = (
            s for s in reversed(self._steps) if (s.envelope.time, s.model) == (end.time, model)
        )
        if (step := next(known, None)) is None:
            self._steps.append(step := Step(model, end))
        for record in records:
            (step.statistics if record.array is None else step.tensors)[record.tensor_name] = record
        step.tasks = end.tasks or step.tasks
        arrays = (record.array for record in step.tensors.values())
        step.size = sum(array.nbytes for array in arrays if array is not None)
        step.size += _RECORD_BYTES * (len(step.statistics) + len(step.tensors) + len(step.tasks))
        size = sum(kept.size for kept in self._steps)
        while len(self._steps) > MOST_STEPS or (size > _MOST_BYTES and len(self._steps) > 1):
            size -= self._steps.popleft().size
