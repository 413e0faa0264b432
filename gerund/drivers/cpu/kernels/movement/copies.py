"""Operators that are one strided copy per input or output, in any layout on either side."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Phase, Shapes, operands_of
from gerund.drivers.cpu.kernels.movement.strided import Copier, is_copyable
from gerund.graph import Node
from gerund.ops import movement
from gerund.ops.core.rules import axis_of
from gerund.ops.generators import fill_value
from gerund.ops.rearrangement import block_transpose
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes

_INPUT, _OUTPUT = Ref.input(0), Ref.output()


class Movement:
    name = "copy"

    def __init__(self, node: Node, context: Context) -> None:
        self.node = node
        outputs = [value for value in node.outputs if value]
        data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        layouts = {value.layout for value in (*data, *outputs) if value}
        transposes = len(layouts) > 1 or node.op_type in (
            "Transpose",
            "DepthToSpace",
            "SpaceToDepth",
        )
        self.copier = Copier(context, outputs[0], transposes=transposes)

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch:
        return CpuLaunch(list(self.phases(inputs, outputs, known)))

    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        """The copies to make. This default, one broadcasting copy, serves Expand and Relayout."""
        shape = outputs[0] or ()
        strides = strides_of(inputs[0] or (), self.node.input(0).layout, len(shape))
        yield self.fill_output(shape, _INPUT, strides)

    def input_strides(self, inputs: Shapes, index: int = 0) -> list[int]:
        return strides_of(inputs[index] or (), self.node.input(index).layout)

    def fill_output(self, shape: Sizes | None, source: Ref, strides: Sequence[int]) -> Phase:
        target = strides_of(shape or (), self.node.output.layout)
        return self.copier.phase(shape or (), _OUTPUT, target, source, strides)


class Transpose(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        strides = self.input_strides(inputs)
        permuted = [strides[axis] for axis in movement.permutation(self.node, len(strides))]
        yield self.fill_output(outputs[0], _INPUT, permuted)


class Slice(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        spans = movement.slice_spans(self.node, *operands_of(inputs, known))
        pairs = list(zip(spans, self.input_strides(inputs), strict=True))
        start = sum(kept.start * stride for kept, stride in pairs) * self.copier.itemsize
        steps = [kept.step * stride for kept, stride in pairs]
        yield self.fill_output(outputs[0], Ref.input(0, start), steps)


class Tile(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        sizes, whole = inputs[0] or (), outputs[0] or ()
        repeats = [total // size for total, size in zip(whole, sizes, strict=True)]
        within = strides_of(whole, self.node.output.layout)
        between = [stride * size for stride, size in zip(within, sizes, strict=True)]
        source = [0] * len(sizes) + self.input_strides(inputs)
        yield self.copier.phase([*repeats, *sizes], _OUTPUT, between + within, _INPUT, source)


class Concat(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        strides = strides_of(outputs[0] or (), self.node.output.layout)
        axis, start = axis_of(self.node, len(strides)), 0
        for index, shape in enumerate(inputs):
            if shape and shape[axis]:
                target = Ref.output(0, start * strides[axis] * self.copier.itemsize)
                source = self.input_strides(inputs, index)
                yield self.copier.phase(shape, target, strides, Ref.input(index), source)
                start += shape[axis]


class Split(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        strides = self.input_strides(inputs)
        axis, start = axis_of(self.node, len(strides)), 0
        for index, size in enumerate(movement.split_sizes(self.node, *operands_of(inputs, known))):
            value, shape = self.node.outputs[index], outputs[index]
            if value and shape and size:
                source = Ref.input(0, start * strides[axis] * self.copier.itemsize)
                target = strides_of(shape, value.layout)
                yield self.copier.phase(shape, Ref.output(index), target, source, strides)
            start += int(size)


class ConstantOfShape(Movement):
    def __init__(self, node: Node, context: Context) -> None:
        super().__init__(node, context)
        self._fill = context.scalar(fill_value(node))

    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        yield self.fill_output(outputs[0], self._fill, [0] * len(outputs[0] or ()))


class BlockShuffle(Movement):
    def phases(self, inputs: Shapes, outputs: Shapes, known: Known) -> Iterator[Phase]:
        split, order = block_transpose(self.node, inputs[0] or ())
        target, source = strides_of(split, order), strides_of(split, None)
        yield self.copier.phase(split, _OUTPUT, target, _INPUT, source)


_KERNELS = MappingProxyType(
    {
        "Concat": Concat,
        "ConstantOfShape": ConstantOfShape,
        "DepthToSpace": BlockShuffle,
        "Expand": Movement,
        "Relayout": Movement,
        "Slice": Slice,
        "SpaceToDepth": BlockShuffle,
        "Split": Split,
        "Tile": Tile,
        "Transpose": Transpose,
    }
)
OP_TYPES = frozenset(_KERNELS) - {"Relayout"}


def supports(node: Node) -> bool:
    return (
        node.op_type in _KERNELS
        and not node.domain
        and any(is_copyable(value) for value in node.outputs if value)
    )


def prepare(node: Node, context: Context) -> Movement:
    return _KERNELS[node.op_type](node, context)
