"""Simplifies shape arithmetic, so that little is left to plan and none of it blocks a fusion.

Exporters read each size from the tensor at hand. Here it is read once, from the earliest tensor
that has it, and each vector of sizes is put together once.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from gerund.compiler.passes.matching import forward, is_pure, kind
from gerund.graph import Array, Dim, Node, Symbol, Value
from gerund.graph.dtypes import INT64
from gerund.graph.pass_driver import Pass
from gerund.graph.rewriter import Rewriter
from gerund.ops import infer_types

# These pick and arrange sizes without computing new ones.
_ARRANGERS = frozenset({"Concat", "Gather", "Reshape", "Shape", "Slice", "Squeeze", "Unsqueeze"})


class _Simplifier:
    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._graph = rewriter.graph
        self._contents = infer_types(self._graph)
        self._unvisited = set(rewriter.nodes)
        # The earliest tensor and axis of each size, and the earliest value with each content.
        self._origins: dict[Symbol, tuple[Value, int]] = {}
        self._holders: dict[Hashable, Value] = {}
        for value in self._graph.inputs:
            self._note_sizes(value)

    def __call__(self, node: Node) -> bool:
        # On a second visit, `_origins` would hold values computed after this node.
        if node not in self._unvisited:
            return False
        self._unvisited.remove(node)
        content = self._contents.get(node.output) if is_pure(node) and node.outputs[0] else None
        if content is not None:
            return self._simplify_arithmetic(node, content)
        if _changes_nothing(node):
            return forward(self._rewriter, node, node.input(0))
        for value in filter(None, node.outputs):
            self._note_sizes(value)
        return kind(node) == "Reshape" and self._fix_target(node)

    def _note_sizes(self, value: Value) -> None:
        for axis, dim in enumerate(value.shape or ()):
            # No plan sees strings, so reading their shape would end a segment.
            if isinstance(dim, Symbol) and not value.holds_objects:
                self._origins.setdefault(dim, (value, axis))

    def _simplify_arithmetic(self, node: Node, content: Array) -> bool:
        value = node.output
        if content.dtype != object:
            if all(given is None or given.constant is not None for given in node.inputs):
                return False  # Constant folding has already chosen to keep it.
            self._rewriter.fold(node, [np.asarray(content, order="C")])
            return True
        sizes: list[Dim] = content.ravel().tolist()
        holder = self._holders.setdefault((value.dtype, content.shape, *sizes), value)
        if holder is not value:
            self._rewriter.bypass(node, holder)
            return True
        if kind(node) not in _ARRANGERS or value.dtype != INT64 or content.ndim > 1:
            return False
        if len(sizes) == 1:
            return self._read_size(node, sizes[0])
        if not all(map(self._is_available, sizes)):
            return False
        parts = list(map(self._part, sizes))
        if kind(node) == "Concat" and _same_parts(node.inputs, parts):
            return False
        self._rewriter.replace(node, "Concat", parts, axis=0)
        return True

    def _read_size(self, node: Node, size: Dim) -> bool:
        """Make a node that computes one size read it from the first tensor that has that size."""
        if not isinstance(size, Symbol) or size not in self._origins:
            return False
        if node.output.rank == 0:
            part = self._part(size)
            if node.input(0) is part:
                return False
            scalar = self._graph.new_constant("scalar", np.empty(0, INT64))
            self._rewriter.replace(node, "Reshape", [part, scalar])
            return True
        origin, axis = self._origins[size]
        if kind(node) == "Shape" and node.input(0) is origin:
            return False
        self._rewriter.replace(node, "Shape", [origin], start=axis, end=axis + 1)
        return True

    def _is_available(self, size: Dim) -> bool:
        return not isinstance(size, Symbol) or size in self._origins or _key(size) in self._holders

    def _part(self, size: Dim) -> Value:
        """A vector with this one element."""
        if not isinstance(size, Symbol):
            return self._graph.new_constant("size", np.array([size], INT64))
        if _key(size) not in self._holders:
            origin, axis = self._origins[size]
            name = self._graph.fresh_name(f"{origin.name}/size{axis}")
            part = self._holders[_key(size)] = Value(name, INT64, (1,))
            self._graph.add(Node("Shape", name, [origin], [part], {"start": axis, "end": axis + 1}))
        return self._holders[_key(size)]

    def _fix_target(self, node: Node) -> bool:
        data, target = node.input(0), node.optional_input(1)
        content = self._contents.get(target) if target and target.constant is None else None
        if content is None or content.ndim != 1 or data.shape is None:
            return False
        fixed = _constant_target(data.shape, content.tolist(), node.attrs.get("allowzero", 0))
        if fixed is None:
            return False
        constant = self._graph.new_constant(f"{node.name}/shape", np.array(fixed, INT64))
        self._rewriter.replace(node, "Reshape", [data, constant])
        return True


def _key(size: Dim) -> Hashable:
    return INT64, (1,), size


def _changes_nothing(node: Node) -> bool:
    if kind(node) == "Concat":
        return len(node.inputs) == 1
    if kind(node) not in ("Expand", "Reshape") or node.output.shape is None:
        return False
    return node.output.shape == node.input(0).shape


def _same_parts(given: Sequence[Value | None], wanted: Sequence[Value]) -> bool:
    """Whether a Concat of known content reads the wanted values, constants aside."""
    computed = [[v for v in values if v and v.constant is None] for values in (given, wanted)]
    return computed[0] == computed[1]


def _constant_target(shape: Sequence[Dim], target: list[Any], allow_zero: int) -> list[int] | None:
    """The target spelled with 0 (copy the size) and -1 (the rest), if that is always the same."""
    if allow_zero and 0 in target:
        return None
    copied = [shape[i] if size == 0 and i < len(shape) else size for i, size in enumerate(target)]
    fixed = [
        0 if isinstance(size, Symbol) and i < len(shape) and size == shape[i] else size
        for i, size in enumerate(target)
    ]
    others = [size for size in fixed if not isinstance(size, Symbol)]
    if len(others) == len(fixed):
        return others
    # Beside a size that may be 0, a -1 could be anything.
    if len(others) + 1 < len(fixed) or any(size <= 0 for size in others):
        return None
    if math.prod(copied) != math.prod(shape):
        return None
    return [-1 if isinstance(size, Symbol) else size for size in fixed]


SHAPES = Pass("shapes", _Simplifier)
