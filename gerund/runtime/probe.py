"""What the stages of a run share, and the hooks through which it can be watched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gerund.errors import GerundError
from gerund.graph import Array, Graph, Node, Value
from gerund.plan.segments import Segment
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.kv_caches import KvCaches


@dataclass(slots=True)
class Run:
    """What every stage of one request shares."""

    seed: int
    variables: Mapping[str, Array]
    probe: Probe | None = None
    checkpoint: Callable[[], None] | None = None
    tripped: list[str] = field(default_factory=list)
    # Those that tripped the guard only because they reduced no elements.
    empty_reductions: set[Node] = field(default_factory=set)
    # The pass through each enclosing Loop or Scan.
    iteration: tuple[int, ...] = ()
    caches: KvCaches = field(default_factory=KvCaches)


class RunFault(GerundError):
    """The task or lone node named `task` could not do its work."""

    def __init__(self, error: GerundError, task: str) -> None:
        super().__init__(error.code, error.message)
        self.task = task


class CallProbe(Protocol):
    """Watches one call of one graph. Arrays that it is shown may be overwritten later."""

    def launch(self, segment: Segment, ready: ReadyPlan, slots: Sequence[Array]) -> Sequence[int]:
        """Run the plan's tasks as `ready.program` would; positions are those of the plan."""

    def evaluated(self, node: Node, arrays: Mapping[Value, Array], started: float) -> None:
        """A node outside any segment has run, and its outputs are in `arrays`."""

    def leave(self) -> None:
        """The call has succeeded."""


class Probe(Protocol):
    def enter(self, graph: Graph, arrays: Mapping[Value, Array], run: Run) -> CallProbe:
        """A lowered graph is about to run; `arrays` holds its inputs and variables."""
