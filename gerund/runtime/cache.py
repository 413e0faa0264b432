"""Keeps the plans that were used last, ready to replay."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from gerund.drivers.contract import Program
from gerund.graph.traced import SizeProgram, current
from gerund.plan.planner import Plan
from gerund.plan.segments import Segment
from gerund.plan.tasks import Buffer

MOST_PLANS = 512
MOST_BYTES = 32 * 2**20
# A plan above this size is not counted with the others, all of which it would drive out. Each
# segment keeps its last few such plans.
LARGE_BYTES = MOST_BYTES // 4
MOST_LARGE_PLANS = 4
# Roughly what these take in Python and native memory.
_BYTES_PER_TASK = 3000
_BYTES_PER_INSTRUCTION = 250


class ReadyPlan:
    """A plan with its program on the device, fitted to one request at a time."""

    def __init__(
        self,
        segment: Segment,
        plan: Plan,
        program: Program,
        form: Hashable,
        sizes: SizeProgram | None = None,
    ) -> None:
        self.segment, self.plan, self.program = segment, plan, program
        # What all requests that it can serve have in common.
        self.form = form
        self.sizes = sizes or SizeProgram(())
        # Instrumented programs over the same plan, released along with it.
        self.tapped: dict[Hashable, Program] = {}
        self.nbytes = (
            plan.known_bytes
            + len(plan.tasks) * _BYTES_PER_TASK
            + self.sizes.length * _BYTES_PER_INSTRUCTION
        )
        self._outputs = [plan.buffers[value] for value in segment.outputs]
        self._fresh = [segment.outputs.index(value) for value in plan.fresh]
        # The request that it is fitted to, and what a run needs of the plan in plain numbers.
        self.request: Hashable = None
        self.arena_bytes = 0
        self.outputs: list[Buffer] = []
        self.fresh: list[Buffer] = []

    def settle(self, request: Hashable) -> None:
        self.request, self.arena_bytes = request, current(self.plan.arena_bytes)
        self.outputs = [buffer.settled() for buffer in self._outputs]
        self.fresh = [self.outputs[index] for index in self._fresh]

    def release(self) -> None:
        for program in (self.program, *self.tapped.values()):
            program.release()


class PlanCache:
    """A run that makes a plan is a miss; any other is a hit."""

    def __init__(self) -> None:
        self.hits = self.misses = 0
        # The one that was used last comes last.
        self._plans: OrderedDict[ReadyPlan, None] = OrderedDict()
        self._by_request: dict[Hashable, ReadyPlan] = {}
        self._by_form: dict[tuple[Segment, Hashable], list[ReadyPlan]] = {}

    def __len__(self) -> int:
        return len(self._plans)

    def fitted_to(self, request: Hashable) -> ReadyPlan | None:
        ready = self._by_request.get(request)
        if ready is not None:
            self.hits += 1
            self._plans.move_to_end(ready)
        return ready

    def variants(self, segment: Segment, form: Hashable) -> Sequence[ReadyPlan]:
        """The plans whose guards a request of this form may pass, the likeliest first."""
        return self._by_form.get((segment, form), ())

    def refitted(self, ready: ReadyPlan, request: Hashable) -> ReadyPlan:
        """Note that the plan's size program has accepted this request."""
        self.hits += 1
        self._plans.move_to_end(ready)
        variants = self._by_form[ready.segment, ready.form]
        if variants[0] is not ready:
            variants.remove(ready)
            variants.insert(0, ready)
        del self._by_request[ready.request]
        self._by_request[request] = ready
        ready.settle(request)
        return ready

    def add(self, ready: ReadyPlan, request: Hashable) -> ReadyPlan:
        self.misses += 1
        ready.settle(request)
        if ready.nbytes > LARGE_BYTES:
            large = [
                r for r in self._plans if r.nbytes > LARGE_BYTES and r.segment is ready.segment
            ]
            if len(large) >= MOST_LARGE_PLANS:
                self._evict(large[0])
        else:
            small = [r for r in self._plans if r.nbytes <= LARGE_BYTES]
            count, nbytes = len(small), ready.nbytes + sum(r.nbytes for r in small)
            for oldest in small:
                if count < MOST_PLANS and nbytes <= MOST_BYTES:
                    break
                self._evict(oldest)
                count, nbytes = count - 1, nbytes - oldest.nbytes
        self._plans[ready] = None
        self._by_request[request] = ready
        self._by_form.setdefault((ready.segment, ready.form), []).insert(0, ready)
        return ready

    def latest(self, segment: Segment) -> ReadyPlan | None:
        return next((ready for ready in reversed(self._plans) if ready.segment is segment), None)

    def clear(self) -> None:
        for ready in list(self._plans):
            self._evict(ready)

    def _evict(self, ready: ReadyPlan) -> None:
        del self._plans[ready], self._by_request[ready.request]
        variants = self._by_form[ready.segment, ready.form]
        variants.remove(ready)
        if not variants:
            del self._by_form[ready.segment, ready.form]
        ready.release()
