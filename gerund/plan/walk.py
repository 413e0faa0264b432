"""Walks a segment: evaluates shape arithmetic, makes views, and binds kernels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from gerund.graph import Array, Node, Value
from gerund.ops import find_operator
from gerund.ops.collectives import is_collective
from gerund.plan.binder import Binder, Block, Tensor, all_empty, size_in_bytes
from gerund.plan.layouts import lies_row_major, to_physical
from gerund.plan.segments import Segment
from gerund.plan.shape_arithmetic import evaluate_planned
from gerund.plan.tasks import CONSTANT, Launch, Sizes


class Work(NamedTuple):
    """A task before it has a stream and offsets."""

    node: Node
    inputs: list[Tensor | None]
    outputs: list[Tensor | None]
    # The earlier work that it waits for.
    after: set[int]
    launch: Launch | None = None
    copies: bool = False


class Walk:
    """The work and tensors of one segment, given its inputs, whose sizes may be traced."""

    def __init__(
        self,
        segment: Segment,
        binder: Binder,
        shapes: Sequence[Sizes],
        keys: Mapping[Value, Array],
    ) -> None:
        self.work: list[Work] = []
        self.tensors: dict[Value, Tensor] = {}
        self.blocks: list[Block] = []
        # The size of the values that were evaluated.
        self.known_bytes = 0
        self._segment, self._binder = segment, binder
        # The work that has finished once a node counts as done.
        self._effects: dict[Node, set[int]] = {}
        variables: dict[str, Block] = {}
        for slot, (value, shape) in enumerate(zip(segment.inputs, shapes, strict=True)):
            block = Block(value.name, size_in_bytes(value, shape), slot)
            if value in segment.variables:
                block = variables.setdefault(segment.variables[value], block)
            self.tensors[value] = Tensor(value, shape, block, keys.get(value))
        for node in segment.nodes:
            self._visit(node)

    def _visit(self, node: Node) -> None:
        inputs = [(self.tensors.get(v) or self._constant(v)) if v else None for v in node.inputs]
        if node in self._segment.planned:
            self._effects[node] = self._after(list(node.control_inputs))
            for value, result in evaluate_planned(node, inputs, self._binder):
                self.known_bytes += self._constant(value, result).block.nbytes
            return
        after = self._effects[node] = self._after(node.predecessors())
        shapes, launch = self._binder.fit(node, inputs)
        if node.op_type == "Assign":
            variable, source = cast(list[Tensor], inputs)
            self.tensors[node.output] = Tensor(node.output, variable.shape, variable.block)
            if source.block is not variable.block:
                after.update(variable.block.users)
                self._add(Work(node, [source], [variable], after, copies=True))
        elif _is_view(node, inputs[0] if inputs else None, shapes[0]):
            source, shape = cast(Tensor, inputs[0]), cast(Sizes, shapes[0])
            if source.value in self._segment.variables:
                # A view would change with the next Assign.
                self._add(Work(node, [source], [self._new(node.output, shape)], after, copies=True))
            else:
                data = None if source.data is None else source.data.reshape(shape)
                self.tensors[node.output] = Tensor(node.output, shape, source.block, data)
        else:
            pairs = zip(node.outputs, shapes, strict=True)
            outputs = [self._new(v, cast(Sizes, shape)) if v else None for v, shape in pairs]
            # The other ranks wait for this one even if it has nothing to give.
            if not all_empty(shapes) or is_collective(node):
                self._add(Work(node, inputs, outputs, after, launch))

    def _after(self, nodes: list[Node]) -> set[int]:
        return {index for node in nodes for index in self._effects.get(node, ())}

    def _add(self, work: Work) -> None:
        index = len(self.work)
        for tensor in (*work.inputs, *work.outputs):
            if tensor:
                if tensor.value in self._segment.variables:
                    work.after.update(
                        u for u in tensor.block.users if u < index and self._assigns(u)
                    )
                tensor.block.users.append(index)
        self.work.append(work)
        self._effects[work.node] = {index}

    def _assigns(self, index: int) -> bool:
        return self.work[index].node.op_type == "Assign"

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


def _is_view(node: Node, source: Tensor | None, shape: Sizes | None) -> bool:
    operator = find_operator(node)
    if not (operator and operator.view):
        return False
    output = node.output
    assert source
    assert shape is not None
    if source.value.layout == output.layout and (not output.layout or source.shape == shape):
        return True
    return lies_row_major(source.shape, source.value.layout) and lies_row_major(
        shape, output.layout
    )
