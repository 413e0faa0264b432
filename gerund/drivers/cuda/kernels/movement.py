"""Operators that are one strided copy per input or output, in any layout on either side."""

import math
from collections.abc import Iterator, Sequence

from gerund.drivers.cuda.kernel import OUTPUT, CudaKernel, CudaLaunch, Known, Ref, operands
from gerund.drivers.cuda.kernels.elementwise import View, copier, is_copyable
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.lower.expression import check_for
from gerund.ops import movement
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.ops.rearrangement import block_transpose
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes

_BLOCKWISE = frozenset({"DepthToSpace", "SpaceToDepth"})
_OP_TYPES = _BLOCKWISE | {"Concat", "Expand", "Relayout", "Slice", "Split", "Tile", "Transpose"}
_INPUT = Ref("input")


class Movement(CudaKernel):
    name = "copy"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            not node.domain
            and node.op_type in _OP_TYPES
            and all(node.outputs)
            and (node.op_type != "Concat" or all(node.inputs))
            and is_copyable(dtype_of(node))
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        self._copiers = [copier(resources, dtype_of(node), check_for(v)) for v in node.outputs if v]

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        return CudaLaunch(
            [
                self._copiers[target.ref.position].command(shape, (target, source))
                for shape, target, source in self._copies(inputs, outputs, known)
                if math.prod(shape)
            ]
        )

    def _copies(
        self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known
    ) -> Iterator[tuple[Sizes, View, View]]:
        """Each copy's shape, target and source."""
        node, shape, itemsize = self.node, outputs[0], dtype_of(self.node).itemsize
        sources = [
            View(Ref("input", index), strides_of(inputs[index], value.layout, len(shape)))
            for index, value in enumerate(filter(None, node.inputs))
        ]
        targets = [
            View(Ref("output", index), strides_of(outputs[index], value.layout))
            for index, value in enumerate(filter(None, node.outputs))
        ]
        target, strides = targets[0], sources[0].strides
        if node.op_type in ("Concat", "Split"):
            joins, axis, start = node.op_type == "Concat", axis_of(node, len(shape)), 0
            whole = target if joins else sources[0]
            for sizes, part in zip(
                *((inputs, sources) if joins else (outputs, targets)), strict=True
            ):
                offset = start * whole.strides[axis] * itemsize
                within = View(whole.ref._replace(offset=offset), whole.strides)
                yield (sizes, within, part) if joins else (sizes, part, within)
                start += sizes[axis]
        elif node.op_type == "Transpose":
            order = movement.permutation(node, len(shape))
            yield shape, target, View(_INPUT, [strides[axis] for axis in order])
        elif node.op_type in _BLOCKWISE:
            split, order = block_transpose(node, inputs[0])
            yield (
                split,
                View(OUTPUT, strides_of(split, order)),
                View(_INPUT, strides_of(split, None)),
            )
        elif node.op_type == "Slice":
            ranges = movement.slice_ranges(node, *operands(node, inputs, known))
            pairs = list(zip(ranges, strides, strict=True))
            first = Ref("input", 0, sum(kept.start * step for kept, step in pairs) * itemsize)
            yield shape, target, View(first, [kept.step * step for kept, step in pairs])
        elif node.op_type == "Tile":
            repeats = (total // size for total, size in zip(shape, inputs[0], strict=True))
            jumps = (step * size for step, size in zip(target.strides, inputs[0], strict=True))
            yield (
                (*repeats, *inputs[0]),
                View(OUTPUT, [*jumps, *target.strides]),
                View(_INPUT, [*[0] * len(shape), *strides]),
            )
        else:
            yield shape, target, sources[0]
