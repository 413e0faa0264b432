"""Fits single nodes to sizes: applies their shape rules and binds their kernels."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

from gerund.errors import Code, GerundError
from gerund.graph import Array, DType, Node, Value, format_shape
from gerund.graph.traced import identity, is_traced
from gerund.ops import Operand, needed_inputs, output_shapes
from gerund.ops.core.rules import INDEX_TYPES, static
from gerund.plan.tasks import ARENA, Kernel, Launch, Sizes

# A fit is remembered if the planned values that went into it have at most this many elements.
_LARGEST_REMEMBERED = 64

Fit: TypeAlias = tuple[list[Sizes | None], Launch | None]


@dataclass(eq=False, slots=True)
class Block:
    """Memory that a value and its views share."""

    name: str
    nbytes: int
    slot: int = ARENA
    offset: int = 0
    # The tasks that touch it, in order.
    users: list[int] = field(default_factory=list)


class Tensor(NamedTuple):
    value: Value
    shape: Sizes
    block: Block
    # The contents, if the planner knows them. Where they depend on the request, this is an object
    # array of traced integers.
    data: Array | None = None

    @property
    def has_traced_data(self) -> bool:
        return self.data is not None and self.data.dtype != self.value.dtype

    def with_pinned_data(self) -> "Tensor":
        """With plain contents, which the plan's guards then require of every request."""
        if not self.has_traced_data:
            return self
        return self._replace(data=cast(Array, self.data).astype(self.value.dtype))

    def pinned(self) -> "Tensor":
        return self.with_pinned_data()._replace(shape=tuple(map(int, self.shape)))


class Binder:
    """Serves one plan. The nodes of repeated layers share a kernel, and so share its fit."""

    def __init__(self, kernels: Mapping[Node, Kernel], memory_limit: int, limit_name: str) -> None:
        self.kernels = kernels
        self._memory_limit, self._limit_name = memory_limit, limit_name
        self._fits: dict[Hashable, Fit] = {}

    def fit(self, node: Node, inputs: Sequence[Tensor | None]) -> Fit:
        """The shape of each output, and the launch if the node has a kernel that takes them."""
        kernel = self.kernels.get(node)
        signature = None if kernel is None else _signature(inputs)
        if signature is None:
            return self._fit_somehow(node, inputs)
        key = id(kernel), signature
        if key not in self._fits:
            self._fits[key] = self._fit_somehow(node, inputs)
        return self._fits[key]

    def _fit_somehow(self, node: Node, inputs: Sequence[Tensor | None]) -> Fit:
        """Only plain integers can show that a request is wrong, and not the rule too narrow."""
        if any(t and t.has_traced_data for t in inputs):
            try:
                return self._fit(node, _as_rules_take_them(node, inputs))
            except Exception:
                inputs = [t and t.with_pinned_data() for t in inputs]
        try:
            return self._fit(node, inputs)
        except Exception:
            if not any(is_traced(size) for t in inputs if t for size in t.shape):
                raise
        return self._fit(node, [t and t.pinned() for t in inputs])

    def _fit(self, node: Node, inputs: Sequence[Tensor | None]) -> Fit:
        found = output_shapes(node, [t and Operand(t.shape, t.data) for t in inputs])
        shapes: list[Sizes | None] = []
        for value, shape in zip(node.outputs, found, strict=False):
            sizes = static(shape) if value else None
            if value and sizes is not None:
                if any(size < 0 for size in sizes):
                    raise GerundError(
                        Code.INVALID_ARGUMENT, f"{node}: negative size in {format_shape(sizes)}"
                    )
                self.check_size(size_in_bytes(value, sizes), node)
            shapes.append(sizes)
        kernel = self.kernels.get(node)
        if kernel is None or all_empty(shapes):
            return shapes, None
        known = [t and t.data for t in inputs]
        return shapes, kernel.bind([t and t.shape for t in inputs], shapes, known)

    def check_size(self, nbytes: int, user: object) -> None:
        if nbytes > self._memory_limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"{user} needs {nbytes:,} bytes; {self._limit_name} is {self._memory_limit:,}",
            )


def _as_rules_take_them(node: Node, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Traced contents are shown only as integers that decide a shape, or as Range's bounds."""
    needed = needed_inputs(node)

    def shown(tensor: Tensor) -> Tensor:
        if tensor.value not in needed:
            return tensor._replace(data=None)
        is_expected = tensor.value.dtype in INDEX_TYPES or node.op_type == "Range"
        return tensor if is_expected else tensor.with_pinned_data()

    return [shown(t) if t and t.has_traced_data else t for t in inputs]


def _signature(inputs: Sequence[Tensor | None]) -> Hashable | None:
    key: list[object] = []
    for tensor in inputs:
        if tensor and tensor.value.constant is None:
            key.append(tuple(map(identity, tensor.shape)))
            if tensor.data is None:
                key.append(None)
            elif tensor.data.size > _LARGEST_REMEMBERED:
                return None
            elif tensor.data.dtype == object:
                key.append(tuple(map(identity, tensor.data.flat)))
            else:
                key.append(tensor.data.tobytes())
    return tuple(key)


def all_empty(shapes: Sequence[Sizes | None]) -> bool:
    return all(shape is None or 0 in shape for shape in shapes)


def size_in_bytes(value: Value, shape: Sizes) -> int:
    return math.prod(shape) * cast(DType, value.dtype).itemsize
