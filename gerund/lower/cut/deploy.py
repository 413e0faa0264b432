"""Cuts a model for several devices and readies one rank's graph to run."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Graph, Node
from gerund.graph.effects import DEVICE_INDEX
from gerund.lower.cut.choice import STRATEGIES, Choice, Chooser
from gerund.lower.cut.cost import assumed_sizes, estimate_seconds
from gerund.lower.cut.rewrite import RankGraph, rank_graph
from gerund.lower.cut.ways import has_cut_info
from gerund.ops import infer_types
from gerund.ops.collectives import is_collective


def cut_graph(
    graph: Graph,
    rank: int,
    count: int,
    strategy: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> tuple[str, RankGraph]:
    """The strategy, which is the same on every rank, and this rank's graph.

    With no `strategy` given, the graph's own `cut_info` decides, or else the estimate for `shapes`.
    """
    if strategy is not None and strategy not in STRATEGIES:
        known = ", ".join(STRATEGIES)
        raise GerundError(Code.INVALID_ARGUMENT, f"unknown cut {strategy!r}: choose {known}")
    graph = graph.copy()
    chooser = Chooser(graph, infer_types(graph), count)
    options: dict[str, dict[Node, Choice]]
    if _knows_ranks(graph):
        # Its values differ from rank to rank, so slices of them would not fit together.
        options = {"none": {}}
    elif any(node.touches_objects for node in graph.nodes()):
        # Collectives move bytes, and pointers mean nothing to another rank.
        options = {"none": {}}
    elif strategy is not None:
        options = {strategy: chooser.choose(strategy)}
    elif any(map(has_cut_info, graph.nodes())):
        options = {"cut_info": chooser.choose("cut_info")}
    else:
        options = {"none": {}} | {name: chooser.choose(name) for name in STRATEGIES}
    sizes = assumed_sizes(graph, shapes or {}, count)

    def seconds(name: str) -> float:
        # The last rank has the largest share.
        return estimate_seconds(rank_graph(graph, options[name], count - 1, count), sizes, count)

    best = min(options, key=seconds) if len(options) > 1 else next(iter(options))
    return best if options[best] else "none", rank_graph(graph, options[best], rank, count)


def bound_to_rank(graph: Graph, rank: int) -> Graph:
    """The graph with the rank's index as a constant, and its collectives in a fixed order."""
    if _knows_ranks(graph):
        graph = graph.copy()
        _bind(graph, rank)
    return graph


def _knows_ranks(graph: Graph) -> bool:
    return any(is_collective(node) or _is_device_index(node) for node in graph.walk())


def _bind(graph: Graph, rank: int) -> None:
    nodes = graph.nodes()
    for node in filter(_is_device_index, nodes):
        graph.remove(node)
        node.output.constant = np.full_like(node.attrs["initial"], rank)
    for earlier, later in pairwise(filter(is_collective, nodes)):
        later.run_after(earlier)
    for subgraph in (subgraph for node in nodes for subgraph in node.subgraphs):
        _bind(subgraph, rank)


def _is_device_index(node: Node) -> bool:
    return node.op_type == "Variable" and node.attrs["variable"] == DEVICE_INDEX
