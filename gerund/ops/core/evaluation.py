"""Runs nodes with numpy: the emulator, host kernels, folding and recomputation all come here."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Graph, Node, Value
from gerund.graph.dtypes import FLOAT32, HALF_TYPES
from gerund.ops.core.control import is_control_flow, run_control_flow
from gerund.ops.core.registry import find_operator
from gerund.ops.core.rules import operands

# Called with each unfused node that ran, its inputs and its outputs.
Observer: TypeAlias = Callable[[Node, Sequence[Array | None], Sequence[Array | None]], None]

# What numpy and the operators' own checks raise for operands that do not fit.
OPERAND_ERRORS = (ValueError, IndexError, ZeroDivisionError, OverflowError)


def evaluate(
    node: Node,
    inputs: Sequence[Array | None],
    seed: int = 0,
    *,
    observer: Observer | None = None,
    wide: bool = False,
) -> list[Array | None]:
    """One result per output, in logical shape and any strides; it may share an input's memory.

    float16 and bfloat16 are computed in float32 and rounded at a Cast and at the node's outputs,
    so not between the steps of a fused body. `wide` leaves the outputs unrounded too.
    """
    try:
        with np.errstate(all="ignore"):
            results = _apply(node, inputs, seed, observer)
            outputs = [
                None if value is None else _as_declared(results[i], value, wide)
                for i, value in enumerate(node.outputs)
            ]
    except OPERAND_ERRORS as error:
        raise GerundError(Code.INVALID_ARGUMENT, f"{node}: {error}") from error
    except NotImplementedError as error:
        raise GerundError(Code.UNSUPPORTED, f"{node}: {error}") from error
    if observer and not node.body:
        observer(node, inputs, outputs)
    return outputs


def evaluate_graph(
    graph: Graph,
    inputs: Sequence[Array | None],
    seed: int = 0,
    *,
    observer: Observer | None = None,
    wide: bool = False,
) -> list[Array]:
    """Run every node in turn, with inputs and outputs by position."""
    arrays = dict(zip(graph.inputs, inputs, strict=True))

    def read(value: Value | None) -> Any:
        return None if value is None else arrays.get(value, value.constant)

    nodes = graph.nodes()
    last_reader = {value: node for node in nodes for value in node.inputs if value}
    for node in nodes:
        results = evaluate(node, list(map(read, node.inputs)), seed, observer=observer, wide=wide)
        arrays.update((v, array) for v, array in zip(node.outputs, results, strict=True) if v)
        for value in node.inputs:
            if value and last_reader[value] is node and not graph.is_output(value):
                arrays.pop(value, None)
    return [read(value) for value in graph.outputs.values()]


def iteration_seed(seed: int, iteration: int) -> int:
    """The seed for one pass through a subgraph, so that iterations draw different numbers."""
    return (seed * 1_000_003 + iteration + 1) % 2**63


def _apply(
    node: Node, inputs: Sequence[Array | None], seed: int, observer: Observer | None
) -> Sequence[Any]:
    if node.body:
        return evaluate_graph(node.body, inputs, seed, observer=observer, wide=True)
    if is_control_flow(node):

        def call(graph: Graph, arrays: Sequence[Array], iteration: int) -> list[Array]:
            return evaluate_graph(graph, arrays, iteration_seed(seed, iteration), observer=observer)

        return run_control_flow(node, inputs, call)
    operator = find_operator(node)
    if operator is None:
        from gerund.ops.core.reference import run_reference

        return run_reference(node, inputs)
    if node.touches_objects and not operator.data_dependent:
        # No plan has checked that the operands fit.
        operator.shape(node, *operands(*inputs))
    if not (operator.view or operator.moves_data):
        inputs = [
            x.astype(FLOAT32) if x is not None and x.dtype in HALF_TYPES else x for x in inputs
        ]
    if operator.random:
        # Seeding by name makes the numbers independent of the order in which streams run.
        rng = np.random.default_rng([seed, zlib.crc32(node.name.encode())])
        result = operator.kernel(node, *inputs, rng=rng)
    else:
        result = operator.kernel(node, *inputs)
    return result if isinstance(result, list | tuple) else (result,)


def _as_declared(result: Any, value: Value, wide: bool) -> Array:
    # Left to itself, numpy would give a lone `str` a type that drops a trailing NUL.
    array = np.asarray(result, value.dtype if value.holds_objects else None)
    if value.dtype is None or array.dtype == value.dtype:
        return array
    if wide and value.dtype in HALF_TYPES:
        return array.astype(FLOAT32, copy=False)
    return array.astype(value.dtype)
