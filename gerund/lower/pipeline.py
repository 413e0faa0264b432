"""The steps of lowering, in order."""

from gerund.graph import Graph
from gerund.lower.elementwise import fuse_elementwise
from gerund.lower.fusion import Fuser
from gerund.lower.masks import mark_masks
from gerund.lower.target import Target


def lower(graph: Graph, target: Target, *, fuse: bool) -> Graph:
    """A copy of a typed graph in the forms that the target runs. Subgraphs are not lowered.

    Without `fuse` no nodes are merged, but each still gets the form that drivers know it by.
    """
    graph = graph.copy()
    mark_masks(graph)
    fuser = Fuser(graph, target, merging=fuse)
    fuse_elementwise(fuser)
    return graph
