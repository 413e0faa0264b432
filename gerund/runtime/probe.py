"""What the stages of a run share, and the hooks through which it can be watched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from gerund.errors import GerundError
from gerund.graph import Array, Graph, Node, Value
from gerund.ops.core.evaluation import iteration_seed
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.empty_reductions import reduced_nothing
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

    def note_tripped(self, plan: Plan, positions: Sequence[int]) -> None:
        if positions:
            self.tripped += (plan.tasks[position].name for position in positions)
            self.empty_reductions.update(reduced_nothing(plan, positions))

    def inside(self, iteration: int, *, loops: bool) -> Run:
        """For one pass through a subgraph."""
        return Run(
            iteration_seed(self.seed, iteration),
            self.variables,
            self.probe,
            self.checkpoint,
            self.tripped,
            self.empty_reductions,
            (*self.iteration, iteration) if loops else self.iteration,
            # A run holds on to the caches that it makes, and a loop makes them in every pass.
            KvCaches() if loops else self.caches,
        )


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
