"""GatherND and ScatterND, whose indices are tuples that each name a slice."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import C_TYPES, check, element
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    Command,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    clearing,
)
from gerund.drivers.cuda.kernels.elementwise import View, copier, is_copyable, moved_as
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.indexing import Slices, named_slices
from gerund.plan.tasks import Sizes

_DEEPEST = 8
_INDICES, _SCRATCH = Ref("input", 1), Ref("scratch")


class _Lookup:
    """A thread for each element of each slice. The indices are the last of the tensors.

    The body has the number of its `slice`, the `place` that the slice's tuple names, and the
    element's offsets: `listed` among the slices, and `placed` in the data. After a fault
    `is_inside` is false, and neither `place` nor `placed` may be used.
    """

    def __init__(self, resources: CudaResources, node: Node, tensors: int, body: str) -> None:
        head = f"""
  const int listed = thread_number(), length = a.n[1], depth = a.n[3];
  if (listed >= a.n[0]) return;
  const int slice = listed / length;
  int place = slice / a.n[2];
  bool is_inside = true;
  for (int axis = 0; axis < depth && is_inside; axis++) {{
    const i64 given = {element(tensors - 1, dtype_of(node, 1), "slice * depth + axis")};
    const i64 size = a.n[4 + axis], index = given < 0 ? given + size : given;
    is_inside = index >= 0 && index < size;
    if (is_inside) place = place * size + index; else fault(a.status, given);
  }}
  const int placed = is_inside ? place * length + listed % length : 0;"""
        self._function = Function(resources, head + body, tensors, 4 + _DEEPEST)

    def command(self, slices: Slices, *refs: Ref) -> Command:
        number, per_batch, length, sizes = slices
        if len(sizes) > _DEEPEST:
            raise Unfit("the tuples are too long")
        integers = length, per_batch, len(sizes), *sizes, *[0] * (_DEEPEST - len(sizes))
        return self._function.spread(number * length, (*refs, _INDICES), integers)


class GatherND(CudaKernel):
    name = "gather"

    @staticmethod
    def supports(node: Node) -> bool:
        return not node.domain and node.op_type == "GatherND" and is_copyable(dtype_of(node))

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        stored = check_for(node.output)
        moved = moved_as(dtype_of(node), stored)
        body = f"""
  const auto y = is_inside ? {element(1, moved, "placed")} : {C_TYPES[moved]}();
  {element(0, moved, "listed")} = y;
  {check("widen(y)", stored)}"""
        self._gather = _Lookup(resources, node, 3, body)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        slices = named_slices(self.node, *inputs)
        return CudaLaunch(
            [self._gather.command(slices, OUTPUT, Ref("input"))], explain=slices.explain
        )


class ScatterND(CudaKernel):
    """Updates first claim their places, so that of two with one tuple only the later writes."""

    name = "scatter"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            not node.domain
            and node.op_type == "ScatterND"
            and is_copyable(dtype_of(node))
            and node.attrs.get("reduction", "none") == "none"
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, stored = dtype_of(node), check_for(node.output)
        moved = moved_as(dtype, stored)
        claim = "\n  if (is_inside) atomicMax((int*)a.p[0] + place, slice);"
        write = f"""
  if (!is_inside || ((int*)a.p[2])[place] != slice) return;
  const auto y = {element(0, moved, "placed")} = {element(1, moved, "listed")};
  {check("widen(y)", stored)}"""
        self._copier = copier(resources, dtype, stored)
        self._claim, self._write = (
            _Lookup(resources, node, 2, claim),
            _Lookup(resources, node, 4, write),
        )

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        slices, size = named_slices(self.node, *inputs[:2]), math.prod(outputs[0])
        commands = [self._copier.command([size], [View(OUTPUT, [1]), View(Ref("input"), [1])])]
        if not slices.number:
            return CudaLaunch(commands)
        claims = 4 * (size // slices.length)
        commands += (
            clearing(self.resources, _SCRATCH, claims),
            self._claim.command(slices._replace(length=1), _SCRATCH),
            self._write.command(slices, OUTPUT, Ref("input", 2), _SCRATCH),
        )
        return CudaLaunch(commands, claims, slices.explain)
