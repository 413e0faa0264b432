"""Places the boxes of one level in layers, from top to bottom."""

import math
from collections import Counter
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import NamedTuple

from fast_sugiyama import from_edges

Edge = tuple[int, int]
Point = tuple[float, float]

# Each routed edge takes a lane, and a mask may be read by every layer of a model.
_MOST_ROUTED = 4
_SPACING = 100
_LANE_WIDTH = 0.15


class Layout(NamedTuple):
    """A unit is the distance between neighbouring boxes, across or down."""

    places: list[Point]
    # The points that an edge passes between its ends. Those that have no route are missing.
    routes: dict[Edge, list[Point]]


def arrange(count: int, edges: Collection[Edge]) -> Layout:
    """Boxes are numbered in the order of the graph."""
    places: dict[int, Point] = {}
    routes: dict[Edge, list[Point]] = {}
    left = 0.0
    # The library numbers an edge's bends from 0 up, so boxes get the negative numbers.
    given = [(~source, ~target) for source, target in _routable(edges)]
    parts = from_edges(given, vertex_spacing=_SPACING, dummy_size=_LANE_WIDTH) if given else []
    for positions, _, _, links in sorted(parts, key=lambda part: -len(part[0])):
        least_x = min(x for _, (x, _) in positions)
        most_y = max(y for _, (_, y) in positions)
        points = {
            int(vertex): (left + (x - least_x) / _SPACING, (most_y - y) / _SPACING)
            for vertex, (x, y) in positions
        }
        _spread(points)
        left = max(x for x, _ in points.values()) + 1
        places.update((~vertex, point) for vertex, point in points.items() if vertex < 0)
        pairs = [(int(source), int(target)) for source, target in links or ()]
        following = dict(pairs)
        for source, target in (pair for pair in pairs if pair[0] < 0):
            bends = []
            while target >= 0:
                bends.append(points[target])
                target = following[target]
            routes[~source, ~target] = bends
    lone = [box for box in range(count) if box not in places]
    taken = [*places.values(), *(bend for bends in routes.values() for bend in bends)]
    for row, box in enumerate(lone):
        places[box] = max((x + 1 for x, y in taken if y == row), default=0), row
    return Layout([places[box] for box in range(count)], routes)


def _spread(points: dict[int, Point]) -> None:
    """The library now and then puts neighbours too near, and those on the right give way."""
    free: dict[float, float] = {}
    for vertex, (x, y) in sorted(points.items(), key=lambda item: item[1]):
        half = (1 if vertex < 0 else _LANE_WIDTH) / 2
        x = max(x, free.get(y, -math.inf) + half)
        points[vertex], free[y] = (x, y), x + half


def _routable(edges: Collection[Edge]) -> list[Edge]:
    """Without circles, which folds can form, and with few edges out of any box."""
    kept = sorted(edges)
    while cycle := _cycle_in(kept):
        kept.remove(max(pairwise(cycle), key=lambda edge: edge[0] - edge[1]))
    leaving = Counter(source for source, _ in kept)
    arriving = Counter(target for _, target in kept)
    routed: list[Edge] = []
    for source, target in kept:
        is_first = not routed or routed[-1][0] != source
        if leaving[source] > _MOST_ROUTED and not is_first and arriving[target] > 1:
            arriving[target] -= 1
        else:
            routed.append((source, target))
    return routed


def _cycle_in(edges: Collection[Edge]) -> list[int]:
    sorter = TopologicalSorter[int]()
    for source, target in edges:
        sorter.add(target, source)
    try:
        sorter.prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
