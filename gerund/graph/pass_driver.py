"""Runs passes over a graph and its subgraphs until none changes anything."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gerund.errors import Code, GerundError
from gerund.graph.ir import Graph, Node
from gerund.graph.rewriter import Rewriter

MOST_ROUNDS = 8
_MOST_VISITS_PER_NODE = 16

# Looks at one node, makes at most one rewrite that leaves a correct graph, and says if it did.
Rule: TypeAlias = Callable[[Node], bool]


@dataclass(frozen=True, slots=True)
class Pass:
    name: str
    # Makes the rule for one sweep over one graph.
    start: Callable[[Rewriter], Rule]


@dataclass(frozen=True, slots=True)
class PassReport:
    """What one run of a pass did. Rounds count from 1, and nodes include those of subgraphs."""

    name: str
    round: int
    rewrites: int
    nodes_before: int
    nodes_after: int
    seconds: float


def run_passes(
    graph: Graph, passes: Sequence[Pass], max_rewrites: int | None = None
) -> Iterator[PassReport]:
    """Edit the graph in place, pausing with a report after each pass."""
    budget = math.inf if max_rewrites is None else max_rewrites
    size = sum(1 for _ in graph.walk())
    idle = 0
    for round_number in range(1, MOST_ROUNDS + 1):
        for current in passes:
            if idle == len(passes) or budget <= 0:
                return
            began = time.perf_counter()
            rewrites = _sweep(graph, current, budget)
            before, size = size, sum(1 for _ in graph.walk()) if rewrites else size
            budget -= rewrites
            idle = 0 if rewrites else idle + 1
            seconds = time.perf_counter() - began
            yield PassReport(current.name, round_number, rewrites, before, size, seconds)


def _sweep(graph: Graph, current: Pass, budget: float) -> int:
    """Visit nodes in dependency order, then the neighbours of each change, then subgraphs."""
    rewrites, node = 0, None
    try:
        rewriter = Rewriter(graph)
        rule = current.start(rewriter)
        queue, queued = deque(rewriter.nodes), set(rewriter.nodes)
        for _ in range(_MOST_VISITS_PER_NODE * len(queue)):
            if not queue or rewrites >= budget:
                break
            node = queue.popleft()
            queued.remove(node)
            if node not in graph:
                continue
            neighbours = [*node.predecessors(), *node.successors()]
            if rule(node):
                rewrites += 1
                again = [other for other in neighbours if other not in queued]
                queue.extend(again)
                queued.update(again)
        nodes = graph.nodes() if rewrites else rewriter.nodes
    except Exception as error:
        code = error.code if isinstance(error, GerundError) else Code.INTERNAL
        cause = str(error) if isinstance(error, GerundError) else repr(error)
        place = f" at {node}" if node else ""
        raise GerundError(code, f"the pass {current.name} failed{place}: {cause}") from error
    for subgraph in (subgraph for node in nodes for subgraph in node.subgraphs):
        rewrites += _sweep(subgraph, current, budget - rewrites)
    return rewrites
