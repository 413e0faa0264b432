"""Pad in every mode: a thread for each output finds its source."""

import math
from collections.abc import Sequence
from types import MappingProxyType

from gerund.drivers.cuda.emitter import check, element
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    counter,
    operands,
    walk,
    walk_length,
)
from gerund.drivers.cuda.kernels.elementwise import is_copyable, moved_as
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.padding import default_fill, pad_amounts, pad_mode
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes

_MOST_AXES = 4
# C for a position in [0, size), from a position `p` that may lie outside.
_CLAMPED = "least(greatest(p, 0), size - 1)"
_SOURCES = MappingProxyType({
    "constant": _CLAMPED, "edge": _CLAMPED, "wrap": "floored(p % size, size)",
    "reflect": "reflected(p < 0 ? -p : p, greatest(2u * (size - 1), 1u))",
})  # fmt: skip


class Pad(CudaKernel):
    name = "pad"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            not node.domain
            and node.op_type == "Pad"
            and node.attrs.get("mode", "constant") in _SOURCES
            and is_copyable(dtype_of(node))
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        mode, stored = pad_mode(node), check_for(node.output)
        moved = moved_as(dtype_of(node), stored)
        if node.optional_input(2):
            self._fill = Ref("input", 2)
        else:
            self._fill = Ref("fixed", offset=resources.keep(default_fill(node, dtype_of(node))))
        body = f"""
  const auto reflected = [](u32 p, u32 period) -> int {{
    return least(p % period, period - p % period);
  }};
  if (thread_number() >= a.n[0]) return;
  int at[{2 + _MOST_AXES}] = {{}};
  locate(a.n + {2 + 3 * _MOST_AXES}, thread_number(), at);
  bool is_filled = false;
#pragma unroll
  for (int axis = 0; axis < {_MOST_AXES}; axis++) {{
    if (axis == a.n[1]) break;
    const int p = at[2 + axis] - a.n[2 + 3 * axis], size = a.n[3 + 3 * axis];
    is_filled |= {int(mode == "constant")} && (p < 0 || p >= size);
    at[1] += {_SOURCES[mode]} * a.n[4 + 3 * axis];
  }}
  const auto y = is_filled ? {element(2, moved, "0")} : {element(1, moved, "at[1]")};
  {element(0, moved, "at[0]")} = y;
  {check("widen(y)", stored)}"""
        self._function = Function(
            resources, body, 3, 2 + 3 * _MOST_AXES + walk_length(2 + _MOST_AXES)
        )

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, sizes, shape = self.node, inputs[0], outputs[0]
        source, cropped = strides_of(sizes, node.input(0).layout), 0
        facts, padded = list[int](), list[int]()
        for axis, (before, after) in enumerate(pad_amounts(node, *operands(node, inputs, known))):
            kept = sizes[axis] + min(before, 0) + min(after, 0)
            if kept <= 0:
                raise Unfit("nothing is left of the input")
            cropped += max(-before, 0) * source[axis]
            if kept < shape[axis]:
                padded.append(axis)
                facts += max(before, 0), kept, source[axis]
                source[axis] = 0
        if len(padded) > _MOST_AXES:
            raise Unfit("too many axes are padded")
        unused = _MOST_AXES - len(padded)
        positions = [counter(axis, len(shape)) for axis in (*padded, *[None] * unused)]
        axes = coalesce(shape, [strides_of(shape, node.output.layout), source, *positions])
        refs = OUTPUT, Ref("input", 0, cropped * dtype_of(node).itemsize), self._fill
        integers = (len(padded), *facts, *[0] * 3 * unused, *walk(axes))
        return CudaLaunch([self._function.spread(math.prod(shape), refs, integers)])
