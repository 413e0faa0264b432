"""If, Loop and Scan, over any way of running a subgraph."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np

from gerund.graph import Array, Graph, Node, Symbol, Value

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

# (subgraph, its inputs, the iteration) -> its outputs
Call: TypeAlias = Callable[[Graph, Sequence[Array], int], Sequence[Array]]


def is_control_flow(node: Node) -> bool:
    return node.op_type in CONTROL_FLOW and not node.domain


def run_control_flow(node: Node, inputs: Sequence[Array | None], call: Call) -> list[Array]:
    split = len(inputs) - node.attrs.get("captures", 0)
    own, captured = inputs[:split], _present(inputs[split:])
    if node.op_type == "If":
        branch = "then_branch" if _present(own)[0].item() else "else_branch"
        return list(call(node.attrs[branch], captured, 0))
    if node.op_type == "Loop":
        return _loop(node, [*own, None, None][: max(2, split)], captured, call)
    return _scan(node, _present(own), captured, call)


def _present(arrays: Sequence[Array | None]) -> list[Array]:
    return [array for array in arrays if array is not None]


def _loop(node: Node, own: list[Array | None], captured: list[Array], call: Call) -> list[Array]:
    body: Graph = node.attrs["body"]
    limit, condition, state = own[0], own[1], _present(own[2:])
    going = np.array(True) if condition is None else condition
    rows: list[Sequence[Array]] = []
    for step in count() if limit is None else range(int(limit.item())):
        if condition is not None and not going.item():
            break
        index = np.array(step, np.int64, ndmin=body.inputs[0].rank or 0)
        going = going.reshape((1,) * (body.inputs[1].rank or 0))
        going, *results = call(body, [index, going, *state, *captured], step)
        state, row = results[: len(state)], results[len(state) :]
        rows.append(row)
    collected = list(body.outputs.values())[1 + len(state) :]
    return state + [_stack([row[i] for row in rows], v) for i, v in enumerate(collected)]


def _scan(node: Node, own: list[Array], captured: list[Array], call: Call) -> list[Array]:
    body: Graph = node.attrs["body"]
    split = len(own) - node.attrs["num_scan_inputs"]
    state = own[:split]

    def setting(name: str, index: int) -> int:
        return int(node.attrs[name][index]) if name in node.attrs else 0

    def directed(array: Array, backwards: int) -> Array:
        return array[::-1] if backwards else array

    scanned = [
        directed(
            np.moveaxis(x, setting("scan_input_axes", i), 0), setting("scan_input_directions", i)
        )
        for i, x in enumerate(own[split:])
    ]
    if len({len(x) for x in scanned}) != 1:
        raise ValueError(f"the scanned inputs differ in length: {[len(x) for x in scanned]}")
    rows: list[Sequence[Array]] = []
    for step in range(len(scanned[0])):
        results = call(body, [*state, *(x[step, ...] for x in scanned), *captured], step)
        state = list(results[:split])
        rows.append(results[split:])
    for i, value in enumerate(list(body.outputs.values())[split:]):
        stacked = directed(
            _stack([row[i] for row in rows], value), setting("scan_output_directions", i)
        )
        state.append(np.moveaxis(stacked, 0, setting("scan_output_axes", i)))
    return state


def _stack(arrays: list[Array], value: Value) -> Array:
    if arrays:
        return np.stack(arrays)
    sizes = [0 if isinstance(dim, Symbol) else dim for dim in value.shape or ()]
    return np.empty((0, *sizes), value.dtype)
