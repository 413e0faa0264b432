"""Fits single nodes to sizes: applies their shape rules and binds their kernels."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from gerund.errors import Code, GerundError
from gerund.graph import Array, Node, Value, format_shape
from gerund.ops import Operand, output_shapes
from gerund.plan.likeness import likeness
from gerund.plan.tasks import ARENA, Kernel, Launch, Sizes

# Output shapes are remembered if the planned values that went into it are this small.
_LARGEST_REMEMBERED_BYTES = 256
_MOST_RESULTS = 16

_Results: TypeAlias = dict[Hashable, list[Sizes | None]]


@dataclass(eq=False, slots=True)
class Block:
    """Memory that a value and its views share."""

    name: str
    nbytes: int
    slot: int = ARENA
    offset: int = 0
    # The steps that touch it, in order.
    users: list[int] = field(default_factory=list)


class Tensor(NamedTuple):
    value: Value
    shape: Sizes
    block: Block
    # The contents, if the planner knows them.
    data: Array | None = None


class Binder:
    """Fits nodes to sizes. Remembers each kernel's last fit, and like nodes' last shapes."""

    def __init__(self, kernels: Mapping[Node, Kernel], memory_limit: int) -> None:
        self.kernels = kernels
        self._memory_limit = memory_limit
        self._last_fit: dict[int, tuple[Hashable, list[Sizes | None], Launch | None]] = {}
        self._by_likeness: dict[Hashable, _Results] = {}
        self._results: dict[Node, _Results] = {}

    def fit(
        self, node: Node, inputs: Sequence[Tensor | None]
    ) -> tuple[list[Sizes | None], Launch | None]:
        kernel = self.kernels.get(node)
        if kernel is None:
            return self.shapes(node, inputs), None
        key, last = _signature(inputs), self._last_fit.get(id(kernel))
        if last and key is not None and last[0] == key:
            return last[1:]
        shapes, launch = self.shapes(node, inputs), None
        if not all_empty(shapes):
            launch = kernel.bind(
                [t and t.shape for t in inputs], shapes, [t and t.data for t in inputs]
            )
        self._last_fit[id(kernel)] = key, shapes, launch
        return shapes, launch

    def shapes(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Sizes | None]:
        key = _signature(inputs)
        if key is None:
            return self._apply_rule(node, inputs)
        results = self._results.get(node)
        if results is None:
            results = self._results[node] = self._by_likeness.setdefault(likeness(node), {})
        if key not in results:
            if len(results) >= _MOST_RESULTS:
                results.clear()
            results[key] = self._apply_rule(node, inputs)
        return results[key]

    def _apply_rule(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Sizes | None]:
        found = output_shapes(node, [t and Operand(t.shape, t.data) for t in inputs])
        shapes: list[Sizes | None] = []
        for value, shape in zip(node.outputs, found, strict=False):
            sizes = tuple(map(int, shape)) if value else None
            if value and sizes is not None:
                if sizes and min(sizes) < 0:
                    raise GerundError(
                        Code.INVALID_ARGUMENT, f"{node}: negative size in {format_shape(sizes)}"
                    )
                self.check_size(size_in_bytes(value, sizes), node)
            shapes.append(sizes)
        return shapes

    def check_size(self, nbytes: int, user: object) -> None:
        if nbytes > self._memory_limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"{user} needs {nbytes:,} bytes; the memory limit is {self._memory_limit:,}",
            )


def _signature(inputs: Sequence[Tensor | None]) -> Hashable | None:
    key: list[object] = []
    for tensor in inputs:
        if tensor and tensor.value.constant is None:
            key.append(tensor.shape)
            if tensor.data is not None:
                if tensor.data.nbytes > _LARGEST_REMEMBERED_BYTES:
                    return None
                key.append(tensor.data.tobytes())
    return tuple(key)


def all_empty(shapes: Sequence[Sizes | None]) -> bool:
    return all(shape is None or 0 in shape for shape in shapes)


def size_in_bytes(value: Value, shape: Sizes) -> int:
    assert value.dtype is not None
    return math.prod(shape) * value.dtype.itemsize
