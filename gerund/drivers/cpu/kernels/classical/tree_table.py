"""A forest as one table of nodes that all make the same test, so that a step needs no branch."""

from typing import NamedTuple

import numpy as np

from gerund.drivers.cpu.parts.ordering import sort_keys
from gerund.graph import Array
from gerund.graph.dtypes import INT64
from gerund.ops.classical.forest import ABOVE, AT_LEAST, BELOW, EQUAL, UNEQUAL, Forest

# A node's fields. It leads to LOW if the row's key in COLUMN is at most LIMIT, and else to HIGH.
COLUMN, LIMIT, LOW, HIGH = range(4)
NODE_SIZE = 4


class TreeTable(NamedTuple):
    """Nodes are named by their first field's offset from the first branch.

    Leaves lie before that, in reverse, and lead to themselves. Their LIMIT is their first target.
    """

    nodes: Array
    roots: Array
    # [columns, 2]: a feature, and the key that its NaN gets: below or above every number's.
    columns: Array


def tree_table(forest: Forest, column_size: int) -> TreeTable:
    features, tests, thresholds, passes_missing, children = forest.branches
    keys = sort_keys(thresholds)
    highest = np.iinfo(keys.dtype).max
    passes_high = np.isin(tests, (ABOVE, AT_LEAST))
    # No number is above, below or equal to a NaN.
    keys[np.isnan(thresholds)] = 1
    keys[np.isnan(thresholds) & passes_high] = highest - 1
    limits = keys - np.isin(tests, (BELOW, AT_LEAST))
    following = np.where((passes_high | (tests == UNEQUAL))[:, None], children[:, ::-1], children)
    nan_is_low = (passes_missing != passes_high) & (tests != UNEQUAL)

    # What is at most a number is equal to it if a second node finds that it is not below it.
    equalities = np.flatnonzero(tests >= EQUAL)
    seconds = following[equalities, ::-1]
    following[equalities, 0] = len(tests) + np.arange(len(equalities))
    following = np.concatenate([following, seconds])
    limits = np.concatenate([limits, keys[equalities] - 1])
    wanted = np.concatenate([2 * features + nan_is_low, 2 * features[equalities]])

    used, columns = np.unique(wanted, return_inverse=True)
    leaves = np.arange(-len(forest.leaves.starts), 0)
    nodes = np.zeros((len(leaves) + len(limits), NODE_SIZE), keys.dtype)
    nodes[len(leaves) :, COLUMN] = columns * column_size
    nodes[len(leaves) :, LIMIT] = limits
    nodes[: len(leaves), LIMIT] = forest.leaves.starts[::-1]
    nodes[:, LOW:] = NODE_SIZE * np.concatenate([np.stack([leaves, leaves], 1), following])
    sources = np.stack([used // 2, used % 2 - 1], 1).astype(INT64)
    return TreeTable(nodes, NODE_SIZE * forest.roots.astype(INT64), sources)
