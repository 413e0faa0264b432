"""Walks a segment at known sizes: evaluates shape arithmetic, makes views, and binds kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import numpy as np

from gerund.errors import Code, GerundError
from gerund.graph import Array, Node, Value, format_shape
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import Operand, evaluate, find_operator, output_shapes
from gerund.ops.collectives import is_collective
from gerund.plan.layouts import lies_row_major, to_physical
from gerund.plan.segments import Segment
from gerund.plan.tasks import ARENA, CONSTANT, Kernel, Launch, Sizes

# A node's last binding is remembered if the planned values that went into it are this small.
_LARGEST_REMEMBERED_BYTES = 4096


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


class Step(NamedTuple):
    """A task before it has a stream and offsets."""

    node: Node
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    after: set[int]
    launch: Launch | None = None
    copies: bool = False


class Binder:
    """Fits nodes to sizes, and remembers each node's last fit: a new shape often changes few."""

    def __init__(self, kernels: Mapping[Node, Kernel], memory_limit: int) -> None:
        self.kernels = kernels
        self._memory_limit = memory_limit
        self._last: dict[Node, tuple[object, list[Sizes | None], Launch | None]] = {}

    def fit(
        self, node: Node, inputs: Sequence[Tensor | None]
    ) -> tuple[list[Sizes | None], Launch | None]:
        key = _signature(inputs)
        last = self._last.get(node)
        if last and key is not None and last[0] == key:
            return last[1:]
        shapes, launch = self.shapes(node, inputs), None
        kernel = self.kernels.get(node)
        if kernel and not _all_empty(shapes):
            launch = kernel.bind(
                [t and t.shape for t in inputs], shapes, [t and t.data for t in inputs]
            )
        self._last[node] = key, shapes, launch
        return shapes, launch

    def shapes(self, node: Node, inputs: Sequence[Tensor | None]) -> list[Sizes | None]:
        found = output_shapes(node, [t and Operand(t.shape, t.data) for t in inputs])
        shapes: list[Sizes | None] = []
        for value, shape in zip(node.outputs, found, strict=False):
            sizes = tuple(map(int, shape)) if value else None
            if value and sizes is not None:
                if sizes and min(sizes) < 0:
                    raise GerundError(
                        Code.INVALID_ARGUMENT, f"{node}: negative size in {format_shape(sizes)}"
                    )
                self.check_size(_nbytes(value, sizes), node)
            shapes.append(sizes)
        return shapes

    def check_size(self, nbytes: int, user: object) -> None:
        if nbytes > self._memory_limit:
            raise GerundError(
                Code.RESOURCE_EXHAUSTED,
                f"{user} needs {nbytes:,} bytes; the memory limit is {self._memory_limit:,}",
            )


class Walk:
    """The steps and tensors of one segment, given its inputs."""

    def __init__(
        self,
        segment: Segment,
        binder: Binder,
        shapes: Sequence[Sizes],
        keys: Mapping[Value, Array],
    ) -> None:
        self.steps: list[Step] = []
        self.tensors: dict[Value, Tensor] = {}
        self.blocks: list[Block] = []
        self.known_bytes = 0
        self._segment, self._binder = segment, binder
        # The steps that have finished once a node counts as done.
        self._effects: dict[Node, set[int]] = {}
        variables: dict[str, Block] = {}
        for slot, (value, shape) in enumerate(zip(segment.inputs, shapes, strict=True)):
            block = Block(value.name, _nbytes(value, shape), slot)
            if value in segment.variables:
                block = variables.setdefault(segment.variables[value], block)
            self.tensors[value] = Tensor(value, shape, block, keys.get(value))
        for node in segment.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        inputs = [v and (self.tensors.get(v) or self._constant(v)) for v in node.inputs]
        if node in self._segment.planned:
            self._effects[node] = self._after(list(node.control_inputs))
            self._evaluate(node, inputs)
            return
        after = self._effects[node] = self._after(node.predecessors())
        shapes, launch = self._binder.fit(node, inputs)
        operator = find_operator(node)
        if node.op_type == "Assign":
            variable, source = cast(list[Tensor], inputs)
            self.tensors[node.output] = Tensor(node.output, variable.shape, variable.block)
            if source.block is not variable.block:
                after.update(variable.block.users)
                self._add(Step(node, [source], [variable], after, copies=True))
        elif operator and operator.view and _keeps_bytes(inputs[0], node.output, shapes[0]):
            source, shape = cast(Tensor, inputs[0]), cast(Sizes, shapes[0])
            if source.value in self._segment.variables:
                # A view would change with the next Assign.
                self._add(Step(node, [source], [self._new(node.output, shape)], after, copies=True))
            else:
                data = None if source.data is None else source.data.reshape(shape)
                self.tensors[node.output] = Tensor(node.output, shape, source.block, data)
        else:
            pairs = zip(node.outputs, shapes, strict=True)
            outputs = [value and self._new(value, cast(Sizes, shape)) for value, shape in pairs]
            # The other ranks wait for this one even if it has nothing to give.
            if not _all_empty(shapes) or is_collective(node):
                self._add(Step(node, inputs, outputs, after, launch))

    def _after(self, nodes: list[Node]) -> set[int]:
        return {step for node in nodes for step in self._effects.get(node, ())}

    def _add(self, step: Step) -> None:
        index = len(self.steps)
        for tensor in (*step.inputs, *step.outputs):
            if tensor:
                if tensor.value in self._segment.variables:
                    step.after.update(
                        u for u in tensor.block.users if u < index and self._assigns(u)
                    )
                tensor.block.users.append(index)
        self.steps.append(step)
        self._effects[step.node] = {index}

    def _assigns(self, step: int) -> bool:
        return self.steps[step].node.op_type == "Assign"

    def _new(self, value: Value, shape: Sizes) -> Tensor:
        self.blocks.append(Block(value.name, _nbytes(value, shape)))
        tensor = self.tensors[value] = Tensor(value, shape, self.blocks[-1])
        return tensor

    def _constant(self, value: Value, data: Array | None = None) -> Tensor:
        # A rank's part of a weight stays strided: its kernel reads only a packed copy.
        data = cast(Array, value.constant) if data is None else to_physical(data, None)
        block = Block(value.name, data.nbytes, CONSTANT)
        tensor = self.tensors[value] = Tensor(value, data.shape, block, data)
        return tensor

    def _evaluate(self, node: Node, inputs: list[Tensor | None]) -> None:
        arrays = [tensor and tensor.data for tensor in inputs]
        operator = find_operator(node)
        if node.op_type in READS_ONLY_SHAPE:
            arrays = [np.broadcast_to(False, cast(Tensor, inputs[0]).shape)]
        elif operator and not operator.data_dependent:
            self._binder.shapes(node, inputs)
        for value, result in zip(node.outputs, evaluate(node, arrays), strict=True):
            if value:
                self.known_bytes += self._constant(value, result).block.nbytes


def _signature(inputs: Sequence[Tensor | None]) -> list[object] | None:
    key: list[object] = []
    for tensor in inputs:
        if tensor and tensor.value.constant is None:
            key.append(tensor.shape)
            if tensor.data is not None:
                if tensor.data.nbytes > _LARGEST_REMEMBERED_BYTES:
                    return None
                key.append(tensor.data.tobytes())
    return key


def _keeps_bytes(source: Tensor | None, output: Value, shape: Sizes | None) -> bool:
    assert source
    assert shape is not None
    if source.shape == shape and source.value.layout == output.layout:
        return True
    return lies_row_major(source.shape, source.value.layout) and lies_row_major(
        shape, output.layout
    )


def _all_empty(shapes: Sequence[Sizes | None]) -> bool:
    return all(shape is None or 0 in shape for shape in shapes)


def _nbytes(value: Value, shape: Sizes) -> int:
    assert value.dtype is not None
    return math.prod(shape) * value.dtype.itemsize
