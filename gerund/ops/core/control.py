"""If, Loop and Scan, over any way of running a subgraph."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, TypeAlias

import numpy as np

from gerund.graph import Array, Graph, Node, Symbol, Value

CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})

# (subgraph, its inputs, the iteration) -> its outputs
Call: TypeAlias = Callable[[Graph, Sequence[Array], int], Sequence[Array]]


class Remainder(NamedTuple):
    """The passes of a Loop or Scan that follow the first."""

    # Those of the next pass.
    inputs: Sequence[Array]
    # The positions among them that the body's first outputs take in the pass after.
    carried: range
    # The most passes that remain, if the loop says.
    limit: int | None
    # Of a Loop: its counter in the next pass, and whether a false first output ends it.
    counter: int | None = None
    is_conditional: bool = False
    # Of a Scan: the remaining rows of the inputs after `carried`.
    scanned: Sequence[Array] = ()


# Runs all of them some quicker way, or returns None and runs none. The result is the body's
# outputs: the last of those that are carried, and all rows of the others.
Hurry: TypeAlias = Callable[[Graph, Remainder], list[Array] | None]


def is_control_flow(node: Node) -> bool:
    return node.op_type in CONTROL_FLOW and not node.domain


def run_control_flow(
    node: Node, inputs: Sequence[Array | None], call: Call, hurry: Hurry | None = None
) -> list[Array]:
    split = len(inputs) - node.attrs.get("captures", 0)
    own, captured = inputs[:split], _present(inputs[split:])
    if node.op_type == "If":
        branch = "then_branch" if _present(own)[0].item() else "else_branch"
        return list(call(node.attrs[branch], captured, 0))
    if node.op_type == "Loop":
        return _loop(node, [*own, None, None][: max(2, split)], captured, call, hurry)
    return _scan(node, _present(own), captured, call, hurry)


def _present(arrays: Sequence[Array | None]) -> list[Array]:
    return [array for array in arrays if array is not None]


def _loop(
    node: Node, own: list[Array | None], captured: list[Array], call: Call, hurry: Hurry | None
) -> list[Array]:
    body: Graph = node.attrs["body"]
    limit, condition, state = own[0], own[1], _present(own[2:])
    going = np.array(True) if condition is None else condition
    blocks: list[Sequence[Array]] = []
    steps = None if limit is None else int(limit.item())
    for step in count() if steps is None else range(steps):
        if condition is not None and not going.item():
            break
        index = np.array(step, np.int64, ndmin=body.inputs[0].rank or 0)
        going = going.reshape((1,) * (body.inputs[1].rank or 0))
        inputs = [index, going, *state, *captured]
        if hurry and step == 1:
            remaining = None if steps is None else steps - 1
            rest = Remainder(inputs, range(1, 2 + len(state)), remaining, 1, condition is not None)
            if (outputs := hurry(body, rest)) is not None:
                state = outputs[1 : 1 + len(state)]
                blocks.append(outputs[1 + len(state) :])
                break
        going, *results = call(body, inputs, step)
        state = results[: len(state)]
        blocks.append([row[None] for row in results[len(state) :]])
    collected = list(body.outputs.values())[1 + len(state) :]
    return state + [_joined([block[i] for block in blocks], v) for i, v in enumerate(collected)]


def _scan(
    node: Node, own: list[Array], captured: list[Array], call: Call, hurry: Hurry | None
) -> list[Array]:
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
    blocks: list[Sequence[Array]] = []
    for step in range(len(scanned[0])):
        inputs = [*state, *(x[step, ...] for x in scanned), *captured]
        if hurry and step == 1:
            later = [x[1:] for x in scanned]
            rest = Remainder(inputs, range(split), len(later[0]), scanned=later)
            if (outputs := hurry(body, rest)) is not None:
                state = outputs[:split]
                blocks.append(outputs[split:])
                break
        results = call(body, inputs, step)
        state = list(results[:split])
        blocks.append([row[None] for row in results[split:]])
    for i, value in enumerate(list(body.outputs.values())[split:]):
        stacked = directed(
            _joined([block[i] for block in blocks], value), setting("scan_output_directions", i)
        )
        state.append(np.moveaxis(stacked, 0, setting("scan_output_axes", i)))
    return state


def _joined(blocks: list[Array], value: Value) -> Array:
    """All rows of one output, from the blocks of them that its passes gave."""
    if blocks:
        return np.concatenate(blocks)
    sizes = [0 if isinstance(dim, Symbol) else dim for dim in value.shape or ()]
    return np.empty((0, *sizes), value.dtype)
