"""Trilu and Range, where an element's position decides its value."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import C_TYPES, check, element
from gerund.drivers.cuda.kernel import OUTPUT, CudaKernel, CudaLaunch, Function, Known, Ref
from gerund.drivers.cuda.kernels.elementwise import is_copyable, moved_as
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT_TYPES, HALF_TYPES
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.plan.tasks import Sizes


def _every_buffer(node: Node) -> list[Ref]:
    return [OUTPUT, *(Ref("input", position) for position, v in enumerate(node.inputs) if v)]


class Triangle(CudaKernel):
    name = "triangle"

    @staticmethod
    def supports(node: Node) -> bool:
        return not node.domain and node.op_type == "Trilu" and is_copyable(dtype_of(node))

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        stored = check_for(node.output)
        moved = moved_as(dtype_of(node), stored)
        shift = element(2, dtype_of(node, 1), "0") if node.optional_input(1) else "0"
        body = f"""
  const int i = thread_number(), rows = a.n[1], columns = a.n[2];
  if (i >= a.n[0]) return;
  const int diagonal = i % columns - i / columns % rows;
  const bool is_kept = diagonal {">=" if node.attrs.get("upper", 1) else "<="} {shift};
  const auto y = {element(0, moved, "i")} = is_kept ? {element(1, moved, "i")} : {C_TYPES[moved]}();
  {check("widen(y)", stored)}"""
        self._function = Function(resources, body, len(_every_buffer(node)), 3)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        shape, refs = outputs[0], _every_buffer(self.node)
        return CudaLaunch([self._function.spread(math.prod(shape), refs, shape[-2:])])


class Range(CudaKernel):
    """For limits that come from data. The planner evaluates those that come from shapes."""

    name = "range"

    @staticmethod
    def supports(node: Node) -> bool:
        is_range = not node.domain and node.op_type == "Range"
        return is_range and dtype_of(node) in C_TYPES.keys() - HALF_TYPES

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype = dtype_of(node)
        # Signed overflow is undefined in C, so integers wrap around as unsigned ones.
        wide = C_TYPES[dtype] if dtype in FLOAT_TYPES else "u64"
        body = f"""
  if (thread_number() >= a.n[0]) return;
  const {wide} start = {element(1, dtype, "0")}, delta = {element(3, dtype, "0")};
  const auto y = {element(0, dtype, "thread_number()")} = start + thread_number() * delta;
  {check("y", check_for(node.output))}"""
        self._function = Function(resources, body, 4, 1)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        return CudaLaunch([self._function.spread(outputs[0][0], _every_buffer(self.node), ())])
