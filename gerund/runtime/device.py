"""A model's driver, with its kernels and plans."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence

from gerund.drivers import open_driver
from gerund.drivers.collectives.group import Group
from gerund.drivers.contract import DriverOptions
from gerund.graph import Array, Node, Value
from gerund.ops import find_operator
from gerund.plan.binder import Binder
from gerund.plan.likeness import likeness
from gerund.plan.planner import Planner
from gerund.plan.segments import Segment
from gerund.plan.tasks import Kernel, Sizes
from gerund.runtime.api import LoadOptions
from gerund.runtime.cache import PlanCache, ReadyPlan
from gerund.runtime.preparation import Preparation


class Device:
    def __init__(self, options: LoadOptions, group: Group) -> None:
        self.preparation = options.preparation or Preparation()
        packings = options.preparation.packings if options.preparation else None
        settings = DriverOptions(options.threads, options.guard, group, options.tf32, packings)
        self.driver = open_driver(options.device, settings)
        self.guard = options.guard
        self.kernels: dict[Node, Kernel] = {}
        self.plans = PlanCache()
        self.arena_bytes = 0
        limit = options.memory_limit or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        self.memory_limit = limit
        self._planner = Planner(Binder(self.kernels, limit), self.driver.streams)

    def prepare(self, segments: Iterable[Segment]) -> None:
        nodes = [node for s in segments for node in s.nodes if node not in s.planned]
        groups: dict[Hashable, list[Node]] = {}
        for node in filter(computes, nodes):
            groups.setdefault(likeness(node, exact=True), []).append(node)
        kernels = self.driver.prepare([group[0] for group in groups.values()])
        for group in groups.values():
            if group[0] in kernels:
                self.kernels.update(dict.fromkeys(group, kernels[group[0]]))

    def plan(
        self, segment: Segment, shapes: Sequence[Sizes], arrays: Mapping[Value, Array]
    ) -> ReadyPlan:
        """The plan for these input shapes and for the segment's keys, which `arrays` holds."""
        key: tuple[Hashable, ...] = tuple(shapes)
        for value in segment.keys:
            key += (arrays[value].tobytes(),)
        ready = self.plans.get(segment, key)
        if ready is None:
            # The plan may keep views of its keys, and the caller may overwrite the originals.
            keys = {value: arrays[value].copy() for value in segment.keys}
            plan = self._planner.plan(segment, shapes, keys)
            if plan.arena_bytes > self.arena_bytes:
                self.driver.reserve(plan.arena_bytes)
                self.arena_bytes = plan.arena_bytes
            ready = ReadyPlan(plan, self.driver.distribute(plan.tasks))
            self.plans.put(segment, key, ready)
        return ready

    def close(self) -> None:
        self.plans.clear()
        self.kernels.clear()
        self.driver.close()


def computes(node: Node) -> bool:
    """Whether the node needs a kernel, as views and assignments do not."""
    operator = find_operator(node)
    return not (operator and (operator.view or operator.name == "Assign"))
