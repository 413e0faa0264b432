"""Decision trees in one form, whichever operator they came from."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gerund.graph import Array
from gerund.ops.classical.decisions import Decision

# A branch's test, numbered as TreeEnsemble does.
AT_MOST, BELOW, AT_LEAST, ABOVE, EQUAL, UNEQUAL = range(6)
# [test, outcome]: whether the test holds of a number below, at or above the threshold, or of one
# that cannot be compared with it.
_HOLDS = np.array(
    [[1, 1, 0, 0], [1, 0, 0, 0], [0, 1, 1, 0], [0, 0, 1, 0], [0, 1, 0, 0], [1, 0, 1, 1]], bool
)
# How the leaves that a row reaches are joined, and the weight that changes nothing.
AGGREGATES = MappingProxyType(
    {
        "AVERAGE": (np.add, 0.0),
        "SUM": (np.add, 0.0),
        "MIN": (np.minimum, np.inf),
        "MAX": (np.maximum, -np.inf),
    }
)
_WEIGHTS_AT_ONCE = 1 << 20


class Branches(NamedTuple):
    features: Array
    tests: Array
    thresholds: Array
    # Whether a missing value, which is NaN, passes the test.
    passes_missing: Array
    # [branches, 2]: the node that follows a pass and a failure. Leaf i is numbered ~i.
    children: Array


class Leaves(NamedTuple):
    """Leaf i weighs the targets from `starts[i]` on, with the row `weights[i]`."""

    starts: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Forest:
    """Branches may share children, but no path has a cycle and every index is in range."""

    roots: Array
    branches: Branches
    leaves: Leaves
    aggregate: str
    bases: Array
    # The least number of features that a row needs.
    features: int
    decision: Decision

    def predict(self, rows: Array) -> tuple[Array, Array]:
        join, neutral = AGGREGATES[self.aggregate]
        starts, weights = self.leaves
        rows = rows.astype(weights.dtype, copy=False)
        scores = np.full((len(rows), len(self.bases)), neutral, weights.dtype)
        step = max(1, _WEIGHTS_AT_ONCE // (len(self.roots) * weights.shape[1]))
        for first in range(0, len(rows), step):
            reached = self._leaves_reached(rows[first : first + step])
            places = starts[reached] + len(self.bases) * np.arange(len(reached))[:, None]
            places = places[..., None] + np.arange(weights.shape[1])
            # `at` goes tree by tree, so sums round as they do in the native kernel.
            join.at(scores[first:].reshape(-1), places.ravel(), weights[reached].ravel())
        if neutral:
            scores[scores == neutral] = 0
        if self.aggregate == "AVERAGE":
            scores /= len(self.roots)
        scores += self.bases
        return self.decision.winners(scores), scores

    def _leaves_reached(self, rows: Array) -> Array:
        """[rows, trees]. All paths take a step together."""
        features, tests, thresholds, passes_missing, children = self.branches
        nodes = np.tile(self.roots, len(rows))
        moving = np.flatnonzero(nodes >= 0)
        while len(moving):
            at = nodes[moving]
            x, threshold = rows[moving // len(self.roots), features[at]], thresholds[at]
            outcome = np.select([x < threshold, x == threshold, x > threshold], [0, 1, 2], 3)
            passes = _HOLDS[tests[at], outcome] | (np.isnan(x) & passes_missing[at])
            nodes[moving] = following = children[at, 1 - passes]
            moving = moving[following >= 0]
        return ~nodes.reshape(len(rows), -1)
