"""Computes small results of constants once. Weights stay as they are, for drivers to pack."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np

from gerund.compiler.passes.matching import is_pure
from gerund.errors import GerundError
from gerund.graph import Array, Node, Value, is_static
from gerund.graph.containers import is_container
from gerund.graph.dtypes import FLOAT_TYPES
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops import evaluate, find_operator, infer_node
from gerund.ops.quantization import dequantizes_weights

LARGEST_FOLDED_BYTES = 256 * 1024


def _fold(rewriter: Rewriter, node: Node) -> bool:
    operator = find_operator(node)
    if not (operator and is_pure(node)) or any(v and v.constant is None for v in node.inputs):
        return False
    if dequantizes_weights(node):
        return False
    inputs = [value.constant if value else None for value in node.inputs]
    infer_node(node)
    if any(map(is_container, node.outputs)):
        return False
    # A view shares its input's bytes, in memory and in the file.
    sized = node.inputs if operator.data_dependent else node.outputs
    if not operator.view and not all(_is_small(value) for value in sized if value):
        return False
    try:
        results = evaluate(node, inputs)
    except GerundError:
        # It may be in a branch that is never taken; running it reports the error.
        return False
    # An overflow is left to happen at its operator, where a dump can show it.
    if not operator.view and not _are_finite(results) and _are_finite(inputs):
        return False
    rewriter.fold(node, [None if x is None else np.asarray(x, order="C") for x in results])
    return True


def _is_small(value: Value) -> bool:
    # A shape does not tell how many bytes strings take.
    if value.holds_objects:
        return False
    if value.shape is None or value.dtype is None or not is_static(value.shape):
        return False
    return math.prod(map(int, value.shape)) * value.dtype.itemsize <= LARGEST_FOLDED_BYTES


def _are_finite(arrays: Iterable[Array | None]) -> bool:
    return all(np.isfinite(x).all() for x in arrays if x is not None and x.dtype in FLOAT_TYPES)


CONSTANT_FOLDING = Pass("constant_folding", lambda rewriter: partial(_fold, rewriter))
