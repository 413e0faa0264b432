"""Which texts share a run. Each is padded to the longest in its run."""

from collections.abc import Sequence

import numpy as np

# What a run takes beyond its tokens, counted in tokens. Most of the reading of the weights
# overlaps with computing.
_RUN_COST = 7
# A larger run is no quicker for each token, and its tensors fall out of the caches.
_MOST_TOKENS = 1024


def group_by_length(lengths: Sequence[int], *, padding: bool) -> list[list[int]]:
    """Indices of the texts of each run, such that runs and padding together cost the least."""
    order = np.argsort(lengths, kind="stable")
    ordered = np.asarray(lengths)[order]
    # The least cost of the shortest `end` texts, and where their last run then starts.
    costs, starts = np.zeros(len(order) + 1), [0]
    for end, length in enumerate(ordered.tolist(), 1):
        first = max(end - max(_MOST_TOKENS // length, 1), 0)
        if not padding:
            first = max(first, int(np.searchsorted(ordered, length)))
        totals = costs[first:end] + np.arange(end - first, 0, -1) * length
        best = int(totals.argmin())
        costs[end] = totals[best] + _RUN_COST
        starts.append(first + best)
    groups, end = [], len(order)
    while end:
        groups.append(order[starts[end] : end].tolist())
        end = starts[end]
    return groups
