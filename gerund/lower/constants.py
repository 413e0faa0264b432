"""Computes, once at load, what the compiler left unfolded to keep the file small."""

import contextlib
import math
from collections.abc import Callable

import numpy as np

from gerund.errors import GerundError
from gerund.graph import Array, Graph, Node, Value, is_static
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.ops import evaluate, find_operator

# A result may be this many times its inputs, as when int4 weights become float32. What grows
# further, such as an Expand, is cheaper to compute in each run than to keep.
_LARGEST_GROWTH = 8


def derive_constants(graph: Graph, leave: Callable[[Node], bool] = lambda _: False) -> None:
    """Turn casts, scalings and reshapes of weights into constants that a driver can pack."""
    for node in graph.nodes():
        if _is_derivable(node) and not leave(node):
            # A node that fails stays, and is reported by the run that reaches it.
            with contextlib.suppress(GerundError):
                results = evaluate(node, [v.constant if v else None for v in node.inputs])
                # A node that overflows stays too, so that the overflow guard can name it.
                if any(map(_would_trip_guard, node.outputs, results)):
                    continue
                graph.remove(node)
                for value, result in zip(node.outputs, results, strict=True):
                    if value and result is not None:
                        value.constant = result if result.flags.c_contiguous else result.copy()


def _would_trip_guard(value: Value | None, result: Array | None) -> bool:
    if value is None or result is None or value.dtype not in FLOAT_TYPES:
        return False
    return not (value.cleaned or (result < np.inf if value.masked else np.isfinite(result)).all())


def _is_derivable(node: Node) -> bool:
    operator = find_operator(node)
    if operator is None or not operator.pure or node.control_inputs or node.control_outputs:
        return False
    inputs = [value.constant for value in node.inputs if value]
    outputs = [value for value in node.outputs if value]
    if not inputs or any(array is None for array in inputs):
        return False
    if not all(is_static(value.shape) for value in outputs) or _is_read_in_place(node):
        return False
    given = sum(array.nbytes for array in inputs if array is not None)
    made = sum(math.prod(map(int, v.shape or ())) * v.dtype.itemsize for v in outputs if v.dtype)
    return made <= _LARGEST_GROWTH * given


def _is_read_in_place(node: Node) -> bool:
    """A matrix product takes a transposed matrix as it lies, which saves a copy."""
    return (
        node.op_type == "Transpose"
        and node.output.rank == 2
        and [(user.op_type, index) for user, index in node.output.uses]
        in ([("MatMul", 1)], [("Gemm", 1)])
    )
