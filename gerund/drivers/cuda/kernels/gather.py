"""Gather and GatherElements, which fault on an index that is out of range."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import C_TYPES, check, element
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    walk,
    walk_length,
)
from gerund.drivers.cuda.kernels.elementwise import is_copyable, moved_as
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.ops.indexing import index_error
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes


class Gather(CudaKernel):
    name = "gather"

    @staticmethod
    def supports(node: Node) -> bool:
        is_gather = not node.domain and node.op_type in ("Gather", "GatherElements")
        return is_gather and is_copyable(dtype_of(node))

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        stored = check_for(node.output)
        moved = moved_as(dtype_of(node), stored)
        body = f"""
  if (thread_number() >= a.n[0]) return;
  int at[3] = {{}};
  locate(a.n + 3, thread_number(), at);
  const i64 given = {element(2, dtype_of(node, 1), "at[2]")}, size = a.n[1];
  const i64 index = given < 0 ? given + size : given;
  const bool is_inside = index >= 0 && index < size;
  if (!is_inside) fault(a.status, given);
  const auto y = is_inside ? {element(1, moved, "at[1] + index * a.n[2]")} : {C_TYPES[moved]}();
  {element(0, moved, "at[0]")} = y;
  {check("widen(y)", stored)}"""
        self._function = Function(resources, body, 3, 3 + walk_length(3))

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, (data, indices), shape = self.node, inputs, outputs[0]
        axis = axis_of(node, len(data))
        source = strides_of(data, node.input(0).layout)
        picks = strides_of(indices, node.input(1).layout)
        before, step, after = source[:axis], source[axis], source[axis + 1 :]
        if node.op_type == "Gather":
            source = [*before, *[0] * len(picks), *after]
            picks = [*[0] * len(before), *picks, *[0] * len(after)]
        else:
            source[axis] = 0
        axes = coalesce(shape, [strides_of(shape, node.output.layout), source, picks])
        refs, size = (OUTPUT, Ref("input"), Ref("input", 1)), data[axis]
        return CudaLaunch(
            [self._function.spread(math.prod(shape), refs, (size, step, *walk(axes)))],
            explain=lambda index: str(index_error(index, size)),
        )
