"""Ends a decoder's run once its caches are written, since most of a prompt needs no logits."""

from collections.abc import Mapping, Sequence
from typing import Self

from gerund.graph import Array, Graph, Node, Value
from gerund.lower.forms import CachedAttention
from gerund.plan.segments import Segment
from gerund.plan.tasks import NodeTask
from gerund.runtime.cache import ReadyPlan
from gerund.runtime.model import LoadedModel
from gerund.runtime.probe import Run


class CachesOnly:
    """A probe for a model whose caches all grow in place. It leaves the outputs unwritten."""

    def __init__(self, model: LoadedModel) -> None:
        self._driver, self._last_stage = model.device.driver, model.runner.stages[-1]

    def enter(self, graph: Graph, arrays: Mapping[Value, Array], run: Run) -> Self:
        self._seed = run.seed
        return self

    def launch(self, segment: Segment, ready: ReadyPlan, slots: Sequence[Array]) -> Sequence[int]:
        if segment is not self._last_stage:
            return ready.program.launch(slots, self._seed)
        if CachesOnly not in ready.tapped:
            tasks = list(ready.plan.tasks)
            while tasks and not (
                isinstance(last := tasks[-1], NodeTask)
                and isinstance(last.node.form, CachedAttention)
            ):
                tasks.pop()
            with ready.sizes.recording():
                ready.tapped[CachesOnly] = self._driver.distribute(tasks)
        return ready.tapped[CachesOnly].launch(slots, self._seed)

    def evaluated(self, node: Node, arrays: Mapping[Value, Array], started: float) -> None:
        pass

    def leave(self) -> None:
        pass
