"""The ways in which a node may be cut, and how an axis is shared out."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Dim, Node, NotStatic, Value
from gerund.ops import find_operator
from gerund.ops.core.evaluation import OPERAND_ERRORS
from gerund.ops.core.inference import operand_of
from gerund.ops.core.operator import Cut

_CUT_INFO = re.compile(r"cut_info_(input|output)_(\d{1,4})")


class Split(NamedTuple):
    """An axis made of `units` equal runs, such as requests or heads, which the ranks share out."""

    axis: int
    units: Dim


def share(units: int, rank: int, count: int) -> range:
    """A rank's units. With fewer units than ranks, some get none."""
    return range(rank * units // count, (rank + 1) * units // count)


def size_of(value: Value | None, axis: int) -> Dim:
    assert value is not None
    assert value.shape is not None
    return value.shape[axis]


def is_multiple(size: Dim, units: Dim) -> bool:
    return units != 0 and size // units * units == size


def rule_cuts(node: Node, contents: Mapping[Value, Array]) -> list[Cut]:
    """What the operator's rule allows, given what shape inference knows."""
    operator = find_operator(node)
    values = [value for value in (*node.inputs, *node.outputs) if value]
    if operator is None or operator.cut is None or any(v.shape is None for v in values):
        return []
    try:
        return list(operator.cut(node, *(v and operand_of(v, contents) for v in node.inputs)))
    except (NotStatic, *OPERAND_ERRORS):
        return []


def stated_cuts(node: Node, allowed: list[Cut]) -> list[Cut] | None:
    """The ways that the node's `cut_info` attributes list, or None if it has none.

    Row r of each input and output together make way r. Where a way names no output axis, the
    operator's rule supplies it, and a way that the rule does not know is passed over.
    """
    stated = {
        (found[1], int(found[2])): _axes(node, key, found[1], int(found[2]))
        for key in node.attrs
        if (found := _CUT_INFO.fullmatch(key))
    }
    if not stated:
        return None
    cuts = []
    for way in range(max(map(len, stated.values()))):
        axes = {site: rows[way] for site, rows in stated.items() if way < len(rows)}
        inputs = tuple(axes.get(("input", index)) for index in range(len(node.inputs)))
        output = axes.get(("output", 0))
        agreeing = [
            cut
            for cut in allowed
            if output in (None, cut.output)
            and all(cut.axis(i) == axis for (io, i), axis in axes.items() if io == "input")
        ]
        if any(axis is not None for axis in axes.values()):
            cuts += agreeing[:1] or ([] if output is None else [Cut(inputs, output)])
    return cuts


def _axes(node: Node, key: str, io: str, index: int) -> list[int | None]:
    values = node.inputs if io == "input" else node.outputs
    value = values[index] if index < len(values) else None
    rows = np.asarray(node.attrs[key])
    if value is None or rows.ndim != 2 or rows.shape[1] != value.rank:
        problem = f"needs rows with one integer for each axis of {value or 'a missing ' + io}"
    elif not np.isin(rows, (0, 1)).all() or (rows.sum(axis=1) > 1).any():
        problem = "needs rows of 0 with at most one 1"
    else:
        return [int(row.argmax()) if row.any() else None for row in rows]
    raise GerundError(Code.INVALID_MODEL, f"{node}: {key} {problem}")


def has_cut_info(node: Node) -> bool:
    return any(map(_CUT_INFO.fullmatch, node.attrs))
