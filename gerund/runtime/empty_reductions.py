"""Excuses the infinities that a reduction over no elements gives, such as an empty ReduceMax.

They are the defined result and no overflow. This runs only once the guard has tripped.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.plan.planner import Plan
from gerund.plan.tasks import NodeTask

if TYPE_CHECKING:
    from gerund.runtime.runner import GraphRunner

_REDUCING = ("Reduce", "Global")


def reduced_nothing(plan: Plan, tripped: Iterable[int]) -> Iterator[Node]:
    """Of the tasks at these positions, those that made elements from an empty tensor."""

    def is_empty(value: Value) -> bool:
        return value in plan.buffers and 0 in plan.buffers[value].settled().shape

    for task in (plan.tasks[position] for position in tripped):
        if isinstance(task, NodeTask) and any(is_empty(v) for v in task.node.inputs if v):
            steps = task.node.body.nodes() if task.node.body else [task.node]
            if any(step.op_type.startswith(_REDUCING) for step in steps):
                yield task.node


def affected_names(runner: GraphRunner, reductions: Collection[Node]) -> set[str]:
    """These nodes and all that are computed from them, here and in subgraphs."""
    names: set[str] = set()
    spoilt: set[Value | None] = set()
    for node in runner.graph.nodes():
        inner = [runner.subgraphs[graph] for graph in node.subgraphs]
        if node in reductions or not spoilt.isdisjoint(node.inputs):
            found = {node.name}
            found.update(n.name for child in inner for r in child.family() for n in r.graph.nodes())
        else:
            found = {name for child in inner for name in affected_names(child, reductions)}
        if found:
            names |= found
            spoilt.update(value for value in node.outputs if value and value.dtype in FLOAT_TYPES)
    return names
