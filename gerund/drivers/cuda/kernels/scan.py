"""Operators that go along one axis in order: running totals and the position of an extreme."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import C_TYPES, check, element, held, narrow
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    counter,
)
from gerund.drivers.cuda.kernels.elementwise import View
from gerund.drivers.cuda.kernels.rows import Rows
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.graph.dtypes import FLOAT_TYPES, INT64
from gerund.lower.expression import Check, check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.rules import axis_of
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes


class RunningTotal(CudaKernel):
    """A thread for each line."""

    name = "scan"

    @staticmethod
    def supports(node: Node) -> bool:
        is_running = not node.domain and node.op_type in ("CumSum", "CumProd")
        return is_running and dtype_of(node) in C_TYPES

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, is_product = dtype_of(node), node.op_type == "CumProd"
        exclusive, reverse = (bool(node.attrs.get(name)) for name in ("exclusive", "reverse"))
        # Signed overflow is undefined in C, so integers wrap around as unsigned ones.
        wide = held(dtype) if dtype in FLOAT_TYPES else "u64"
        body = f"""
  if (thread_number() >= a.n[0]) return;
  const int size = a.n[1], inner = a.n[2];
  const int start = thread_number() / inner * inner * size + thread_number() % inner;
  {wide} total = {int(is_product)};
  for (int i = 0; i < size; i++) {{
    const int at = start + {"(size - 1 - i)" if reverse else "i"} * inner;
    const {wide} before = total, x = widen({element(1, dtype, "at")});
    total {"*" if is_product else "+"}= x;
    const auto y = {element(0, dtype, "at")} = {narrow("before" if exclusive else "total", dtype)};
    {check("widen(y)", check_for(node.output))}
  }}"""
        self._function = Function(resources, body, 2, 3)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        shape, given = inputs[0], known[1]
        if given is None or not -len(shape) <= given.item() < len(shape):
            raise Unfit("the axis is not known, or out of range")
        size, *inner = shape[given.item() :]
        lines, refs = math.prod(shape) // size, (OUTPUT, Ref("input"))
        return CudaLaunch([self._function.spread(lines, refs, (size, math.prod(inner)))])


class FindExtreme(CudaKernel):
    """Finds the extreme, and then where it lies. A NaN beats every number."""

    name = "scan"

    @staticmethod
    def supports(node: Node) -> bool:
        is_search = not node.domain and node.op_type in ("ArgMax", "ArgMin")
        return is_search and dtype_of(node) in C_TYPES

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        source, dtype = node.input(0), dtype_of(node)
        # Shuffles move nothing narrower than an int.
        wide = "i32" if dtype not in FLOAT_TYPES and dtype.itemsize < 4 else held(dtype)
        fold = "Greatest" if node.op_type == "ArgMax" else "Least"
        pick, none = (
            ("Greatest", "0") if node.attrs.get("select_last_index") else ("Least", "columns")
        )
        body = f"""
  const auto x = [&](const int* at) {{ return ({wide})widen({element(1, dtype, "at[1]")}); }};
  {wide} best = x(base);
  each([&](const int* at) {{
    {check("x(at)", check_for(source) if source.constant is None else Check.NONE)}
    best = {fold}()(best, x(at));
  }});
  best = across(width, best, {fold}());
  int position = {none};
  each([&](const int* at) {{
    if (x(at) == best || x(at) != x(at)) position = {pick}()(position, at[2]);
  }});
  position = across(width, position, {pick}());
  if (!first) {element(0, INT64, "base[0]")} = position;"""
        self._rows = Rows(resources, 3, body)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        shape = inputs[0]
        axis = axis_of(self.node, len(shape))
        views = [
            View(OUTPUT, strides_of((*shape[:axis], 1, *shape[axis + 1 :]), None)),
            View(Ref("input"), strides_of(shape, None)),
            View(OUTPUT, counter(axis, len(shape))),
        ]
        return self._rows.launch(shape, [axis], views)
