"""Spells out the usual cases of ONNX's Attention as the products that lowering fuses."""

import math
from functools import partial

import numpy as np

from gerund.compiler.passes.matching import add_before, kind
from gerund.graph import Array, Node, Shape, Value, is_static
from gerund.graph.dtypes import BOOL, FLOAT32, INT64
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter


class _Speller:
    def __init__(self, rewriter: Rewriter, node: Node) -> None:
        self._rewriter, self._node = rewriter, node
        self._add = partial(add_before, rewriter, node)

    def replace(self, query_shape: Shape) -> None:
        node, add = self._node, self._add
        _, heads, _, size = query_shape
        keys, values = (self._for_each_head(node.input(i), int(heads)) for i in (1, 2))
        scores = add("MatMul", node.input(0), add("Transpose", keys, perm=[0, 1, 3, 2]))
        scores = add("Mul", scores, self._number(node.attrs.get("scale", 1 / math.sqrt(int(size)))))
        visible, blind = self._visible(), None
        if node.optional_input(3):
            # A query that may see no key gives zeros, so its row is unmasked and then dropped.
            blind = add("Not", add("ReduceMax", visible, self._integers(-1)))
            visible = add("Or", visible, blind)
        zero = self._number(0)
        if visible:
            scores = add("Add", scores, add("Where", visible, zero, self._number(-np.inf)))
        weights = add("Softmax", scores, axis=-1)
        if blind:
            self._rewriter.replace(node, "Where", [blind, zero, add("MatMul", weights, values)])
        else:
            self._rewriter.replace(node, "MatMul", [weights, values])

    def _visible(self) -> Value | None:
        add, mask = self._add, self._node.optional_input(3)
        if not self._node.attrs.get("is_causal", 0):
            return mask
        queries = add("Unsqueeze", self._positions(self._node.input(0)), self._integers(1))
        earlier = add("LessOrEqual", self._positions(self._node.input(1)), queries)
        return add("And", earlier, mask) if mask else earlier

    def _positions(self, x: Value) -> Value:
        start, step = (self._constant(np.array(number, INT64)) for number in (0, 1))
        length = self._add("Squeeze", self._add("Shape", x, start=2, end=3), self._integers(0))
        return self._add("Range", start, length, step)

    def _for_each_head(self, x: Value, heads: int) -> Value:
        add, shared = self._add, int((x.shape or ())[1])
        if shared == heads:
            return x
        grouped = add("Unsqueeze", x, self._integers(2))
        copies = add("Expand", grouped, self._integers(heads // shared, 1, 1))
        sizes = add("Shape", x, end=1), self._integers(heads), add("Shape", x, start=2)
        return add("Reshape", copies, add("Concat", *sizes, axis=0), allowzero=1)

    def _number(self, number: float) -> Value:
        return self._constant(np.array(number, FLOAT32))

    def _integers(self, *numbers: int) -> Value:
        return self._constant(np.array(numbers, INT64))

    def _constant(self, array: Array) -> Value:
        return self._rewriter.graph.new_constant(f"{self._node.name}/constant", array)


def _is_usual(node: Node) -> bool:
    """float32 heads, with no cache, window, cap or float mask, in shapes that surely fit."""
    if any(node.inputs[4:]) or any(node.outputs[1:]) or node.attrs.get("softcap"):
        return False
    if any(node.attrs.get(f"{side}_window_size", -1) >= 0 for side in ("left", "right")):
        return False
    if any(x.dtype != FLOAT32 or x.rank != 4 for x in (node.output, *map(node.input, range(3)))):
        return False
    query, key, value = (node.input(index).shape or () for index in range(3))
    if not is_static((query[1], query[3], key[1])) or query[3] == 0:
        return False
    if query[0] != key[0] or key[:2] != value[:2]:
        return False
    if not (mask := node.optional_input(3)):
        return True
    # A mask with fewer columns than keys hides the rest, even if it has just one.
    return bool(mask.dtype == BOOL and mask.shape and mask.shape[-1] == key[2])


def _spell_out(rewriter: Rewriter, node: Node) -> bool:
    if kind(node) != "Attention" or not _is_usual(node):
        return False
    if any(rewriter.assigns_to(value) for value in node.inputs if value):
        return False
    _Speller(rewriter, node).replace(node.input(0).shape or ())
    return True


ATTENTION = Pass("attention", lambda rewriter: partial(_spell_out, rewriter))
