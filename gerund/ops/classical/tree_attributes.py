"""Reads and checks the two ways in which ai.onnx.ml lists trees."""

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Node
from gerund.graph.dtypes import BOOL, FLOAT32, FLOAT64, INT64
from gerund.ops.classical.attributes import check_range, class_labels, listed, listed_or_zeros
from gerund.ops.classical.decisions import (
    TRANSFORMS,
    Decision,
    Mirror,
    for_columns,
    for_two_classes,
    post_transform,
)
from gerund.ops.classical.forest import AGGREGATES, EQUAL, Branches, Forest, Leaves
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import choice

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF")
_LEAF = _MODES.index("LEAF")
# TreeEnsemble lists its leaves apart, and has this mode after the others.
_MEMBER = 6
_MOST_FEATURES = 2**31
_MOST_TARGETS = 2**24
_MOST_WEIGHTS = 2**28


def read_classifier(node: Node) -> Forest:
    classes, transform = len(class_labels(node)), post_transform(node)
    targets = check_range("class_ids", listed(node, "class_ids", INT64), classes)
    bases, decision = _bases(node, classes), for_columns(classes, transform)
    if classes == 2 and len(np.unique(targets)) == 1:
        # Weights that are never negative are shares of the vote, and others are log odds.
        are_shares = listed(node, "class_weights", FLOAT64).min(initial=0) >= 0
        column, threshold = int(targets[0]), 0.5 if are_shares else 0.0
        if column or len(listed(node, "base_values")) == 2:
            bases = bases * (np.arange(2) == column).astype(bases.dtype)
            decision = Decision(2, transform, split=(column, threshold))
        else:
            bases = bases[:1]
            mirror: Mirror = "complement" if are_shares else "negation"
            decision = for_two_classes(transform, mirror, threshold)
    return _read_by_ids(node, "class", "SUM", bases, decision)


def read_regressor(node: Node) -> Forest:
    targets = _target_count(node)
    aggregate = choice(node, "aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    decision = for_columns(targets, post_transform(node))
    return _read_by_ids(node, "target", aggregate, _bases(node, targets), decision)


def read_ensemble(node: Node) -> Forest:
    dtype, targets = _precision(node), _target_count(node)
    modes = check_range("nodes_modes", listed(node, "nodes_modes", INT64), _MEMBER + 1)
    leaf_targets = check_range("leaf_targetids", listed(node, "leaf_targetids", INT64), targets)
    count, leaf_count = len(modes), len(leaf_targets)
    sides = []
    for side in ("true", "false"):
        name = f"nodes_{side}nodeids"
        ids = listed(node, name, INT64, count)
        is_leaf = listed(node, f"nodes_{side}leafs", BOOL, count)
        check_range(name, ids[is_leaf], leaf_count)
        check_range(name, ids[~is_leaf], count)
        sides.append(np.where(is_leaf, ~ids, ids))
    branches = Branches(
        listed(node, "nodes_featureids", INT64, count),
        modes,
        listed(node, "nodes_splits", dtype, count),
        listed_or_zeros(node, "nodes_missing_value_tracks_true", BOOL, count),
        np.stack(sides, 1),
    )
    aggregate = _numbered(node, "aggregate_function", tuple(AGGREGATES), 1)
    weights = listed(node, "leaf_weights", dtype, leaf_count)
    return _checked_forest(
        check_range("tree_roots", listed(node, "tree_roots", INT64), count),
        _without_sets(branches, listed(node, "membership_values", dtype)),
        _leaves(leaf_count, np.arange(leaf_count), leaf_targets, weights, aggregate),
        aggregate,
        np.zeros(targets, dtype),
        for_columns(targets, _numbered(node, "post_transform", TRANSFORMS, 0)),
    )


def _precision(node: Node) -> DType:
    return FLOAT64 if dtype_of(node) == FLOAT64 else FLOAT32


def _target_count(node: Node) -> int:
    count: int = node.attrs.get("n_targets", 1)
    if not 0 < count <= _MOST_TARGETS:
        raise ValueError(f"n_targets is {count}, which is not from 1 to {_MOST_TARGETS}")
    return count


def _numbered(node: Node, name: str, options: tuple[str, ...], default: int) -> str:
    number: int = node.attrs.get(name, default)
    check_range(name, np.array([number]), len(options))
    return options[number]


def _bases(node: Node, targets: int) -> Array:
    bases = listed(node, "base_values", _precision(node))
    if len(bases) > targets:
        raise ValueError(f"base_values has {len(bases)} elements, not {targets}")
    return np.pad(bases, (0, targets - len(bases)))


class _NodeIndex:
    """Finds nodes by their tree's id and their own."""

    def __init__(self, trees: Array, ids: Array) -> None:
        self._trees, firsts = np.unique(trees, return_index=True)
        # The first node that is listed for a tree is its root.
        self.roots = np.sort(firsts)
        self._ids, self._listed = np.unique(ids), (trees, ids)
        self._keys, self._positions = np.unique(self._key(trees, ids), return_index=True)
        if len(self._keys) < len(ids):
            again = np.setdiff1d(np.arange(len(ids)), self._positions)[0]
            raise ValueError(f"tree {trees[again]} has two nodes with the id {ids[again]}")

    def _key(self, trees: Array, ids: Array) -> Array:
        return np.asarray(
            self._trees.searchsorted(trees) * len(self._ids) + self._ids.searchsorted(ids)
        )

    def positions(self, name: str, trees: Array, ids: Array) -> Array:
        found = self._positions.take(self._keys.searchsorted(self._key(trees, ids)), mode="clip")
        lacking = (self._listed[0][found] != trees) | (self._listed[1][found] != ids)
        if lacking.any():
            at = lacking.argmax()
            raise ValueError(f"{name} names node {ids[at]}, which tree {trees[at]} does not have")
        return np.asarray(found)


def _read_by_ids(node: Node, role: str, aggregate: str, bases: Array, decision: Decision) -> Forest:
    """Branches and leaves are in one list, and the attributes of `role` weigh the leaves."""
    modes = _modes(node)
    count, is_leaf = len(modes), modes == _LEAF
    is_branch = ~is_leaf
    trees = listed(node, "nodes_treeids", INT64, count)
    index = _NodeIndex(trees, listed(node, "nodes_nodeids", INT64, count))
    numbers = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(is_branch) - 1)

    def of_branches(name: str, dtype: DType) -> Array:
        return np.asarray(listed(node, name, dtype, count)[is_branch])

    sides = [
        numbers[index.positions(name, trees[is_branch], of_branches(name, INT64))]
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    ]
    branches = Branches(
        of_branches("nodes_featureids", INT64),
        modes[is_branch],
        of_branches("nodes_values", bases.dtype),
        listed_or_zeros(node, "nodes_missing_value_tracks_true", BOOL, count)[is_branch],
        np.stack(sides, 1),
    )
    targets = check_range(f"{role}_ids", listed(node, f"{role}_ids", INT64), len(bases))
    owners = (listed(node, f"{role}_{ids}", INT64, len(targets)) for ids in ("treeids", "nodeids"))
    weighed = numbers[index.positions(f"{role}_nodeids", *owners)]
    weights = listed(node, f"{role}_weights", bases.dtype, len(targets))
    # Some converters weigh branches too, which counts for nothing.
    kept = weighed < 0
    leaves = _leaves(int(is_leaf.sum()), ~weighed[kept], targets[kept], weights[kept], aggregate)
    return _checked_forest(numbers[index.roots], branches, leaves, aggregate, bases, decision)


def _modes(node: Node) -> Array:
    names = node.attrs.get("nodes_modes", [])
    numbers = {name: number for number, name in enumerate(_MODES)}
    if unknown := set(names) - numbers.keys():
        raise ValueError(f"nodes_modes holds {min(unknown)!r}, not one of {', '.join(_MODES)}")
    return np.fromiter(map(numbers.get, names), np.uint8, len(names))


def _without_sets(branches: Branches, members: Array) -> Branches:
    """Turn each test for membership into a chain of tests for equality. A NaN ends each set."""
    features, tests, thresholds, passes_missing, children = branches
    owners = np.flatnonzero(tests == _MEMBER)
    if not len(owners):
        return branches
    if len(members) and not np.isnan(members[-1]):
        members = np.append(members, members.dtype.type(np.nan))
    ends = np.flatnonzero(np.isnan(members))
    if len(ends) != len(owners):
        raise ValueError(f"membership_values has {len(ends)} sets for {len(owners)} nodes")
    # The NaN is the chain's last link, which no number equals. The owner is a copy of the first.
    owner = np.repeat(owners, np.diff(ends, prepend=-1))
    following = len(tests) + 1 + np.arange(len(members))
    failures = np.where(np.isnan(members), children[owner, 1], following)
    links = Branches(
        features[owner],
        np.full(len(members), EQUAL),
        members,
        passes_missing[owner],
        np.stack([children[owner, 0], failures], 1),
    )
    joined = Branches(*map(np.concatenate, zip(branches, links, strict=True)))
    for column in joined:
        column[owners] = column[len(thresholds) + np.append(0, ends[:-1] + 1)]
    return joined


def _leaves(count: int, owners: Array, targets: Array, weights: Array, aggregate: str) -> Leaves:
    """Each leaf's row is only as wide as the widest range of targets that any leaf weighs."""
    join, neutral = AGGREGATES[aggregate]
    owners, targets, weights = (column[weights != neutral] for column in (owners, targets, weights))
    end = int(targets.max(initial=0)) + 1
    starts = np.full(count, end)
    np.minimum.at(starts, owners, targets)
    width = int((targets - starts[owners]).max(initial=0)) + 1
    if count * width > _MOST_WEIGHTS:
        message = f"{count} leaves of {width} targets are more than {_MOST_WEIGHTS} weights"
        raise GerundError(Code.RESOURCE_EXHAUSTED, message)
    starts = starts.clip(max=end - width)
    table = np.full(count * width, neutral, weights.dtype)
    join.at(table, owners * width + targets - starts[owners], weights)
    return Leaves(starts, table.reshape(count, width))


def _checked_forest(
    roots: Array,
    branches: Branches,
    leaves: Leaves,
    aggregate: str,
    bases: Array,
    decision: Decision,
) -> Forest:
    if not len(roots):
        raise ValueError("it has no trees")
    _check_acyclic(branches.children)
    features = check_range("nodes_featureids", branches.features, _MOST_FEATURES)
    needed = int(features.max(initial=-1)) + 1
    return Forest(roots, branches, leaves, aggregate, bases, needed, decision)


def _check_acyclic(children: Array) -> None:
    """Take away the branches without a parent, level by level. What remains is in a cycle."""
    if ((children < 0) | (children > np.arange(len(children))[:, None])).all():
        return
    parents = np.bincount(children[children >= 0], minlength=len(children))
    level = np.flatnonzero(parents == 0)
    while len(level):
        below = children[level]
        below, edges = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= edges
        level = below[parents[below] == 0]
    if parents.any():
        raise ValueError("a path through its trees has a cycle")
