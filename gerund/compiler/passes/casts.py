"""Removes casts that change nothing, and skips those that only widen on the way to another."""

from functools import partial

import numpy as np

from gerund.compiler.passes.matching import forward, kind
from gerund.graph import DType, Node
from gerund.graph.dtypes import BOOL, FLOAT_TYPES, ONNX_NUMBERS
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter


def _clean(rewriter: Rewriter, node: Node) -> bool:
    if kind(node) not in ("Cast", "CastLike"):
        return False
    source, wanted = node.input(0), node.output.dtype
    # Casts to 8-bit floats saturate, even from the same type.
    if source.dtype is None or wanted is None or not _is_ordinary(wanted):
        return False
    if source.dtype == wanted:
        return forward(rewriter, node, source)
    if source.producer and kind(source.producer) == "Cast":
        original = source.producer.input(0)
        if _widens(original.dtype, source.dtype) and not rewriter.assigns_to(original):
            if original.dtype == wanted:
                return forward(rewriter, node, original)
            source = original
    if kind(node) == "Cast" and source is node.input(0):
        return False
    rewriter.replace(node, "Cast", [source], to=ONNX_NUMBERS[wanted])
    return True


def _is_ordinary(dtype: DType) -> bool:
    return dtype in FLOAT_TYPES or dtype.kind in "biu"


def _widens(narrow: DType | None, wide: DType) -> bool:
    """Integers and floats leave their range differently, so neither widens to the other."""
    if narrow is None or not (_is_ordinary(narrow) and _is_ordinary(wide)):
        return False
    if narrow in FLOAT_TYPES:
        return wide in FLOAT_TYPES and wide.itemsize > narrow.itemsize
    return narrow == BOOL or (wide.kind in "iu" and bool(np.can_cast(narrow, wide)))


CASTS = Pass("casts", lambda rewriter: partial(_clean, rewriter))
