"""The hooks through which a run can be watched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from gerund.errors import GerundError
from gerund.graph import Array, Node, Value
from gerund.plan.segments import Segment
from gerund.runtime.cache import ReadyPlan

if TYPE_CHECKING:
    from gerund.runtime.runner import GraphRunner, Run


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
    def enter(self, runner: GraphRunner, arrays: Mapping[Value, Array], run: Run) -> CallProbe:
        """A graph is about to run; `arrays` holds its inputs and variables."""
