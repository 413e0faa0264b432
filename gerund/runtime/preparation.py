"""The part of a load's work that depends only on the model, the options and the machine."""

from dataclasses import dataclass, field

from gerund.drivers.packings import Packing
from gerund.graph import Graph
from gerund.lower import lower
from gerund.lower.target import Target


@dataclass(slots=True)
class Preparation:
    """A load takes from it what is there, and adds the rest."""

    lowered: dict[Graph, Graph] = field(default_factory=dict)
    packings: list[Packing] = field(default_factory=list)

    def lower(self, graph: Graph, target: Target, *, fuse: bool) -> Graph:
        if graph not in self.lowered:
            self.lowered[graph] = lower(graph, target, fuse=fuse)
        return self.lowered[graph]
