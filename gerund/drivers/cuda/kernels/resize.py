"""Resize and Upsample along up to three axes, in any layout, from the operator's own taps."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gerund.drivers.cuda.emitter import check, element, narrow
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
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
from gerund.graph import Array, Node
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.resize import Taps, blends, resize_taps
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes

_AXES = 3
# For one axis, since every cached plan keeps its taps on the device.
_MOST_TAPS = 2**16
# As `Tap` in the kernel.
_TAP = np.dtype([("offset", "i4"), ("weight", "f4")])


class Resize(CudaKernel):
    name = "resize"

    @staticmethod
    def supports(node: Node) -> bool:
        if node.domain or node.op_type not in ("Resize", "Upsample"):
            return False
        return dtype_of(node) in SINGLE_OR_HALF if blends(node) else is_copyable(dtype_of(node))

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, stored = dtype_of(node), check_for(node.output)
        if blends(node):
            y = narrow("blend(t0, a.n[1], at[1], plane)", dtype)
        else:
            dtype = moved_as(dtype, stored)
            y = element(1, dtype, "at[1] + t0->offset + t1->offset + t2->offset")
        body = f"""
  struct alignas(8) Tap {{ int offset; f32 weight; }};
  if (thread_number() >= a.n[0]) return;
  int at[{2 + _AXES}] = {{}};
  locate(a.n + {1 + _AXES}, thread_number(), at);
  const Tap *t0 = (Tap*)a.p[2] + at[2], *t1 = (Tap*)a.p[3] + at[3], *t2 = (Tap*)a.p[4] + at[4];
  const auto blend = [](const Tap* taps, int count, int start, auto read) {{
    f32 total = read(start + taps->offset) * taps->weight;
    for (int k = 1; k < count; k++) total += read(start + taps[k].offset) * taps[k].weight;
    return total;
  }};
  const auto point = [&](int start) {{ return widen({element(1, dtype, "start")}); }};
  const auto line = [&](int start) {{ return blend(t2, a.n[3], start, point); }};
  const auto plane = [&](int start) {{ return blend(t1, a.n[2], start, line); }};
  const auto y = {element(0, dtype, "at[0]")} = {y};
  {check("widen(y)", stored)}"""
        self._function = Function(resources, body, 2 + _AXES, 1 + _AXES + walk_length(2 + _AXES))

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, shape = self.node, outputs[0]
        source = strides_of(inputs[0], node.input(0).layout)
        tables, rows = list[Array](), list[list[int]]()
        for axis, taps in enumerate(resize_taps(node, *operands(node, inputs, known))):
            if taps:
                tables.append(_table(taps, source[axis]))
                rows.append(counter(axis, len(shape), taps.indices.shape[1]))
                source[axis] = 0
        if len(tables) > _AXES:
            raise Unfit("too many axes are resized")
        # A missing axis has one tap, which leaves everything as it is.
        tables = [np.array([[(0, 1)]], _TAP)] * (_AXES - len(tables)) + tables
        rows = [counter(None, len(shape))] * (_AXES - len(rows)) + rows
        axes = coalesce(shape, [strides_of(shape, node.output.layout), source, *rows])
        starts = accumulate((table.nbytes for table in tables[:-1]), initial=0)
        refs = OUTPUT, Ref("input"), *(Ref("table", offset=start) for start in starts)
        integers = *(table.shape[1] for table in tables), *walk(axes)
        command = self._function.spread(math.prod(shape), refs, integers)
        return CudaLaunch([command], tables=[np.concatenate(tables, axis=None)])


def _table(taps: Taps, stride: int) -> Array:
    if taps.outside.any():
        raise Unfit("the region reaches outside the image")
    if taps.indices.size > _MOST_TAPS:
        raise Unfit("an axis is too long")
    table = np.empty(taps.indices.shape, _TAP)
    table["offset"], table["weight"] = taps.indices * stride, taps.weights
    return table
