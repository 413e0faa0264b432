"""A model's driver, with its kernels and plans."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence

from gerund.drivers import open_driver, usable_precision
from gerund.drivers.collectives.group import Group
from gerund.drivers.contract import DriverOptions
from gerund.graph import Array, Node, Value
from gerund.graph.traced import SizeProgram
from gerund.ops import find_operator
from gerund.plan.binder import Binder
from gerund.plan.likeness import likeness
from gerund.plan.planner import Plan, make_plan
from gerund.plan.requests import flatten, traced_inputs
from gerund.plan.segments import Segment
from gerund.plan.tasks import Kernel, Sizes
from gerund.runtime.api import LoadOptions
from gerund.runtime.cache import PlanCache, ReadyPlan
from gerund.runtime.preparation import Preparation


class Device:
    def __init__(self, options: LoadOptions, group: Group) -> None:
        self.preparation = options.preparation or Preparation()
        packings = options.preparation.packings if options.preparation else None
        self.precision = usable_precision(options.device, options.precision)
        settings = DriverOptions(
            options.threads,
            options.guard,
            group,
            options.tf32,
            packings,
            options.strassen,
            self.precision,
        )
        self.driver = open_driver(options.device, settings)
        self.guard = options.guard
        self.kernels: dict[Node, Kernel] = {}
        self.plans = PlanCache()
        self.arena_bytes = 0
        # The most of it that a plan has needed since this was last set to 0.
        self.arena_bytes_used = 0
        limit = options.memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.memory_limit, self._limit_name = limit, options.memory_limit_name

    def prepare(self, segments: Iterable[Segment]) -> None:
        nodes = [node for s in segments for node in s.nodes if node not in s.planned]
        groups: dict[Hashable, list[Node]] = {}
        for node in filter(computes, nodes):
            groups.setdefault(likeness(node), []).append(node)
        kernels = self.driver.prepare([group[0] for group in groups.values()])
        for group in groups.values():
            if group[0] in kernels:
                self.kernels.update(dict.fromkeys(group, kernels[group[0]]))

    def plan(
        self, segment: Segment, shapes: Sequence[Sizes], arrays: Mapping[Value, Array]
    ) -> ReadyPlan:
        """A plan that is fitted to these input shapes and to the segment's keys in `arrays`."""
        request: tuple[Hashable, ...] = (segment, *shapes)
        for value in segment.keys:
            request += (arrays[value].tobytes(),)
        ready = self.plans.fitted_to(request)
        if ready is None:
            ready = self._fit(segment, request, shapes, arrays)
        self.arena_bytes_used = max(self.arena_bytes_used, ready.arena_bytes)
        if ready.arena_bytes > self.arena_bytes:
            self.driver.reserve(ready.arena_bytes)
            self.arena_bytes = ready.arena_bytes
        return ready

    def preview(self, segment: Segment, shapes: Sequence[Sizes]) -> Plan:
        """A plan to look at, for a segment without keys. It takes no memory on the device."""
        return self._make(segment, shapes, {})

    def _fit(
        self,
        segment: Segment,
        request: Hashable,
        shapes: Sequence[Sizes],
        arrays: Mapping[Value, Array],
    ) -> ReadyPlan:
        run_sizes = self.driver.run_sizes
        if run_sizes is None:
            # The plan may keep views of its keys, and the caller may overwrite the originals.
            plan = self._make(segment, shapes, {v: arrays[v].copy() for v in segment.keys})
            ready = ReadyPlan(segment, plan, self.driver.distribute(plan.tasks), request)
            return self.plans.add(ready, request)
        form, numbers = flatten(segment, shapes, arrays)
        for ready in self.plans.variants(segment, form):
            if run_sizes(ready.sizes, numbers):
                return self.plans.refitted(ready, request)
        sizes = SizeProgram(numbers)
        with sizes.recording():
            plan = self._make(segment, *traced_inputs(sizes, segment, shapes, arrays))
            program = self.driver.distribute(plan.tasks)
        return self.plans.add(ReadyPlan(segment, plan, program, form, sizes), request)

    def _make(self, segment: Segment, shapes: Sequence[Sizes], keys: Mapping[Value, Array]) -> Plan:
        binder = Binder(self.kernels, self.memory_limit, self._limit_name)
        return make_plan(segment, binder, self.driver.streams, shapes, keys)

    def close(self) -> None:
        self.plans.clear()
        self.kernels.clear()
        self.driver.close()


def computes(node: Node) -> bool:
    """Whether the node needs a kernel, as views and assignments do not."""
    operator = find_operator(node)
    return not (operator and (operator.view or operator.name == "Assign"))
