"""Pad: a copy of the interior, then a copy for each border."""

from gerund.drivers.cpu.arguments import Ref
from gerund.drivers.cpu.kernel import Context, CpuLaunch, Known, Shapes, operands_of
from gerund.drivers.cpu.kernels.movement.strided import Copier, is_copyable
from gerund.graph import Node
from gerund.graph.traced import least, most
from gerund.ops.core.operator import dtype_of
from gerund.ops.padding import default_fill, pad_amounts, pad_mode
from gerund.plan.layouts import strides_of

OP_TYPES = frozenset({"Pad"})


class Pad:
    name = "pad"

    def __init__(self, node: Node, context: Context) -> None:
        self._node = node
        self._copier = Copier(context, node.output)
        if node.optional_input(2):
            self._fill = Ref.input(2)
        else:
            self._fill = context.scalar(default_fill(node, dtype_of(node)))

    def bind(self, inputs: Shapes, outputs: Shapes, known: Known) -> CpuLaunch | None:
        sizes, shape, mode = inputs[0] or (), outputs[0] or (), pad_mode(self._node)
        amounts = pad_amounts(self._node, *operands_of(inputs, known))
        source = strides_of(sizes, self._node.input(0).layout)
        strides = strides_of(shape, self._node.output.layout)
        # The part of the output that is filled so far.
        box = [n + least(a, 0) + least(b, 0) for n, (a, b) in zip(sizes, amounts, strict=True)]
        corner = [most(before, 0) for before, _ in amounts]
        if any(size <= 0 for size in box):
            return None

        def offset(position: list[int], steps: list[int]) -> int:
            return self._copier.itemsize * sum(i * s for i, s in zip(position, steps, strict=True))

        def output_at(axis: int, index: int) -> Ref:
            return Ref.output(0, offset([*corner[:axis], index, *corner[axis + 1 :]], strides))

        cropped = Ref.input(0, offset([most(-before, 0) for before, _ in amounts], source))
        interior = Ref.output(0, offset(corner, strides))
        phases = [self._copier.phase(box, interior, strides, cropped, source)]
        for axis, (before, after) in enumerate(amounts):
            first, end = corner[axis], corner[axis] + box[axis]
            # Borders that go round more than once are left to the host.
            if mode in ("reflect", "wrap") and most(before, after) > box[axis] - (
                mode == "reflect"
            ):
                return None
            borders = (
                (0, before, {"edge": first, "reflect": 2 * first, "wrap": end - first}),
                (end, after, {"edge": end - 1, "reflect": end - 2, "wrap": first}),
            )
            for start, box[axis], origins in borders:
                if box[axis] <= 0:
                    continue
                origin, steps = self._fill, [0] * len(box)
                if mode != "constant":
                    origin, steps = output_at(axis, origins[mode]), strides.copy()
                    steps[axis] *= {"edge": 0, "reflect": -1, "wrap": 1}[mode]
                target = output_at(axis, start)
                phases.append(self._copier.phase(box, target, strides, origin, steps))
            box[axis], corner[axis] = shape[axis], 0
        return CpuLaunch(phases)


def supports(node: Node) -> bool:
    return not node.domain and node.op_type in OP_TYPES and is_copyable(node.output)


def prepare(node: Node, context: Context) -> Pad:
    return Pad(node, context)
