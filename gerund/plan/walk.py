"""Walks a segment at known sizes: evaluates shape arithmetic, makes views, and binds kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from gerund.graph import Array, Node, Value
from gerund.lower.planned import READS_ONLY_SHAPE
from gerund.ops import evaluate, find_operator
from gerund.ops.collectives import is_collective
from gerund.plan.binder import Binder, Block, Tensor, all_empty, size_in_bytes
from gerund.plan.layouts import lies_row_major, to_physical
from gerund.plan.segments import Segment
from gerund.plan.tasks import CONSTANT, Launch, Sizes


class Step(NamedTuple):
    """A task before it has a stream and offsets."""

    node: Node
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    after: set[int]
    launch: Launch | None = None
    copies: bool = False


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
        self._segment, self._binder = segment, binder
        # The steps that have finished once a node counts as done.
        self._effects: dict[Node, set[int]] = {}
        self._step_of: dict[Node, int] = {}
        variables: dict[str, Block] = {}
        for slot, (value, shape) in enumerate(zip(segment.inputs, shapes, strict=True)):
            block = Block(value.name, size_in_bytes(value, shape), slot)
            if value in segment.variables:
                block = variables.setdefault(segment.variables[value], block)
            self.tensors[value] = Tensor(value, shape, block, keys.get(value))
        for node in segment.nodes:
            self._visit(node)

    def revise(
        self, shapes: Sequence[Sizes], keys: Mapping[Value, Array]
    ) -> tuple[set[Value], list[int]] | None:
        """Fit to other inputs, visiting only what they change: in a decoder's step that is little.

        Returns the changed values and steps. After None, which means that other steps are
        needed, or after an error, the walk is of no more use.
        """
        if any(value in self._segment.variables for value in self._segment.inputs):
            return None
        changed: set[Value] = set()
        steps: list[int] = []

        def update(value: Value, shape: Sizes, data: Array | None = None) -> None:
            _, old_shape, block, old_data = self.tensors[value]
            if shape != old_shape or (
                data is not None and data.tobytes() != cast(Array, old_data).tobytes()
            ):
                block.nbytes = size_in_bytes(value, shape)
                self.tensors[value] = Tensor(value, shape, block, data)
                changed.add(value)

        for value, shape in zip(self._segment.inputs, shapes, strict=True):
            update(value, shape, keys.get(value))
        for node in self._segment.nodes:
            if changed.isdisjoint(node.inputs):
                continue
            inputs = [self.tensors[value] if value else None for value in node.inputs]
            if node in self._segment.planned:
                for value, result in self._evaluate(node, inputs):
                    update(value, result.shape, to_physical(result, None))
                continue
            found, launch = self._binder.fit(node, inputs)
            source, index = inputs[0], self._step_of.get(node)
            is_view = _is_view(node, source, found[0])
            if is_view and source and source.block is self.tensors[node.output].block:
                shape = cast(Sizes, found[0])
                update(node.output, shape, _reshaped(source.data, shape))
            elif is_view or index is None or all_empty(found):
                return None
            else:
                self.steps[index] = self.steps[index]._replace(launch=launch)
                steps.append(index)
                for output, sizes in zip(node.outputs, found, strict=True):
                    if output:
                        update(output, cast(Sizes, sizes))
        return changed, steps

    @property
    def known_bytes(self) -> int:
        """The size of the values that were evaluated."""
        outputs = (value for node in self._segment.planned for value in node.outputs if value)
        return sum(self.tensors[value].block.nbytes for value in outputs)

    def _visit(self, node: Node) -> None:
        inputs = [(self.tensors.get(v) or self._constant(v)) if v else None for v in node.inputs]
        if node in self._segment.planned:
            self._effects[node] = self._after(list(node.control_inputs))
            for value, result in self._evaluate(node, inputs):
                self._constant(value, result)
            return
        after = self._effects[node] = self._after(node.predecessors())
        shapes, launch = self._binder.fit(node, inputs)
        if node.op_type == "Assign":
            variable, source = cast(list[Tensor], inputs)
            self.tensors[node.output] = Tensor(node.output, variable.shape, variable.block)
            if source.block is not variable.block:
                after.update(variable.block.users)
                self._add(Step(node, [source], [variable], after, copies=True))
        elif _is_view(node, inputs[0] if inputs else None, shapes[0]):
            source, shape = cast(Tensor, inputs[0]), cast(Sizes, shapes[0])
            if source.value in self._segment.variables:
                # A view would change with the next Assign.
                self._add(Step(node, [source], [self._new(node.output, shape)], after, copies=True))
            else:
                data = _reshaped(source.data, shape)
                self.tensors[node.output] = Tensor(node.output, shape, source.block, data)
        else:
            pairs = zip(node.outputs, shapes, strict=True)
            outputs = [self._new(v, cast(Sizes, shape)) if v else None for v, shape in pairs]
            # The other ranks wait for this one even if it has nothing to give.
            if not all_empty(shapes) or is_collective(node):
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
        self._step_of[step.node] = index

    def _assigns(self, step: int) -> bool:
        return self.steps[step].node.op_type == "Assign"

    def _new(self, value: Value, shape: Sizes) -> Tensor:
        self.blocks.append(Block(value.name, size_in_bytes(value, shape)))
        tensor = self.tensors[value] = Tensor(value, shape, self.blocks[-1])
        return tensor

    def _constant(self, value: Value, data: Array | None = None) -> Tensor:
        # A rank's part of a weight stays strided: its kernel reads only a packed copy.
        data = cast(Array, value.constant) if data is None else to_physical(data, None)
        block = Block(value.name, data.nbytes, CONSTANT)
        tensor = self.tensors[value] = Tensor(value, data.shape, block, data)
        return tensor

    def _evaluate(self, node: Node, inputs: list[Tensor | None]) -> list[tuple[Value, Array]]:
        arrays = [tensor and tensor.data for tensor in inputs]
        operator = find_operator(node)
        if node.op_type in READS_ONLY_SHAPE:
            arrays = [np.broadcast_to(False, cast(Tensor, inputs[0]).shape)]
        elif operator and not operator.data_dependent:
            shape = self._binder.shapes(node, inputs)[0]
            if operator.view and len(node.outputs) == 1:
                return [(node.output, cast(Array, arrays[0]).reshape(cast(Sizes, shape)))]
        results = zip(node.outputs, evaluate(node, arrays), strict=True)
        return [(value, cast(Array, result)) for value, result in results if value]


def _reshaped(data: Array | None, shape: Sizes) -> Array | None:
    return None if data is None else data.reshape(shape)


def _is_view(node: Node, source: Tensor | None, shape: Sizes | None) -> bool:
    operator = find_operator(node)
    if not (operator and operator.view):
        return False
    output = node.output
    assert source
    assert shape is not None
    if source.shape == shape and source.value.layout == output.layout:
        return True
    return lies_row_major(source.shape, source.value.layout) and lies_row_major(
        shape, output.layout
    )
