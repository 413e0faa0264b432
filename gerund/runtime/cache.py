"""Keeps the plans that were used last, ready to replay."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from gerund.drivers.contract import Program
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment

MOST_PLANS = 512
MOST_BYTES = 32 * 2**20
# Roughly what a task's buffers, launch and table entry take in Python and native memory.
_BYTES_PER_TASK = 3000


@dataclass(eq=False, slots=True)
class ReadyPlan:
    plan: Plan
    program: Program
    # Instrumented programs over the same plan, released along with it.
    variants: dict[Hashable, Program] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.plan.known_bytes + len(self.plan.tasks) * _BYTES_PER_TASK

    def release(self) -> None:
        for program in (self.program, *self.variants.values()):
            program.release()


class PlanCache:
    def __init__(self) -> None:
        self.hits = self.misses = 0
        self._plans: OrderedDict[tuple[Segment, Hashable], ReadyPlan] = OrderedDict()
        self._nbytes = 0

    def __len__(self) -> int:
        return len(self._plans)

    def get(self, segment: Segment, key: Hashable) -> ReadyPlan | None:
        ready = self._plans.get((segment, key))
        if ready is None:
            self.misses += 1
        else:
            self.hits += 1
            self._plans.move_to_end((segment, key))
        return ready

    def put(self, segment: Segment, key: Hashable, ready: ReadyPlan) -> None:
        """Add a plan. It stays even if it alone passes the bound."""
        self._nbytes += ready.nbytes
        while self._plans and (len(self._plans) >= MOST_PLANS or self._nbytes > MOST_BYTES):
            _, evicted = self._plans.popitem(last=False)
            self._nbytes -= evicted.nbytes
            evicted.release()
        self._plans[segment, key] = ready

    def latest(self, segment: Segment) -> ReadyPlan | None:
        return next((r for (s, _), r in reversed(self._plans.items()) if s is segment), None)

    def clear(self) -> None:
        for ready in self._plans.values():
            ready.release()
        self._plans.clear()
        self._nbytes = 0
