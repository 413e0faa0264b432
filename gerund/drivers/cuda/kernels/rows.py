"""Kernels that fold rows: normalisations, softmax and reductions, over any axes and layout."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from gerund.drivers.cuda.emitter import (
    C_TYPES,
    check,
    element,
    emit_expression,
    literal,
    narrow,
    supports_expression,
)
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    operands,
    walk,
    walk_length,
)
from gerund.drivers.cuda.kernels.elementwise import View, operand_views
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.graph.dtypes import BOOL, FLOAT32, FLOAT64, FLOAT_TYPES, INT64
from gerund.lower.expression import Check, check_for
from gerund.lower.forms import Normalization
from gerund.ops.core.operator import dtype_of
from gerund.ops.reductions import keeps_dims, reduce_axes
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes

# A thread on its own takes a row this short, or a longer one whose neighbours lie beside it.
_SHORT_ROW, _STRIDED_ROW = 8, 128
_WIDEST = 512


class Rows:
    """A block or a thread for each row. The output is the first tensor.

    The body has `each(f)`, which gives `f` the tensors' offsets for the thread's share of the
    row, `base` for the offsets of the row itself, `columns`, and `width` for `across`.
    """

    def __init__(self, resources: CudaResources, tensors: int, body: str) -> None:
        length = walk_length(tensors)
        head = f"""
  const int columns = a.n[1], width = a.n[2], first = width == 1 ? 0 : threadIdx.x;
  const u32 row = width == 1 ? thread_number() : blockIdx.x;
  if (row >= a.n[0]) return;
  int base[{tensors}] = {{}};
  locate(a.n + 3, row, base);
  const auto each = [&](auto visit) {{
    for (int column = first; column < columns; column += width) {{
      int at[{tensors}];
#pragma unroll
      for (int t = 0; t < {tensors}; t++) at[t] = base[t];
      locate(a.n + {3 + length}, column, at);
      visit(at);
    }}
  }};"""
        self._function = Function(resources, head + body, tensors, 3 + 2 * length, _WIDEST)

    def launch(self, shape: Sizes, folded: Collection[int], views: Sequence[View]) -> CudaLaunch:
        if 0 in shape:
            raise Unfit("the rows are empty")
        kept = [axis for axis in range(len(shape)) if axis not in folded]
        down, along = (
            coalesce([shape[a] for a in axes], [[v.strides[a] for a in axes] for v in views])
            for axes in (kept, folded)
        )
        rows, columns = (math.prod(axis[0] for axis in axes) for axes in (down, along))
        walks, refs = (*walk(down), *walk(along)), [view.ref for view in views]
        is_strided = all(step != 1 for axis in along for step in axis[1:])
        if columns <= (_STRIDED_ROW if is_strided else _SHORT_ROW):
            return CudaLaunch([self._function.spread(rows, refs, (columns, 1, *walks))])
        width = min(-(-columns // 128) * 32, _WIDEST)
        return CudaLaunch(
            [self._function.command(rows, width, refs, (rows, columns, width, *walks))]
        )


def _output(node: Node, shape: Sizes) -> View:
    return View(OUTPUT, strides_of(shape, node.output.layout))


def _input(node: Node, shape: Sizes) -> View:
    return View(Ref("input"), strides_of(shape, node.input(0).layout))


class Normalize(CudaKernel):
    name = "normalization"

    @staticmethod
    def supports(node: Node) -> bool:
        form = node.form
        return (
            isinstance(form, Normalization)
            and form.prologue.dtype in SINGLE_OR_HALF
            and all(map(supports_expression, (form.prologue, form.epilogue)))
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        assert isinstance(node.form, Normalization)
        self._form = form = node.form
        terms = (*form.prologue.operands, *form.epilogue.operands)
        # An operand of both expressions is passed twice, and the later one is read.
        read = {t.index: element(n, t.dtype, f"at[{n}]") for n, t in enumerate(terms, 1)}
        x = emit_expression(replace(form.prologue, stored=Check.NONE), read.__getitem__)
        y = emit_expression(form.epilogue, read.__getitem__, "(x(at) - mean) * factor")
        body = f"""
  const auto x = [&](const int* at) {{ return {x}; }};
  f32 mean = 0, squares = 0;
  if ({int(form.centred)}) {{
    each([&](const int* at) {{ mean += x(at); }});
    mean = across(width, mean, Plus()) / columns;
  }}
  each([&](const int* at) {{ const f32 d = x(at) - mean; squares = fmaf(d, d, squares); }});
  const f32 variance = across(width, squares, Plus()) / columns;
  bad |= !is_finite(variance);
  const f32 factor = 1 / sqrt(variance + {literal(form.epsilon, FLOAT32)});
  each([&](const int* at) {{
    {element(0, form.epilogue.dtype, "at[0]")} = {narrow(y, form.epilogue.dtype)};
  }});"""
        self._rows = Rows(resources, 1 + len(terms), body)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        form, shape = self._form, outputs[0]
        before, after = (
            operand_views(self.node, expression, inputs, shape)
            for expression in (form.prologue, form.epilogue)
        )
        views = [_output(self.node, shape), *before, *after]
        return self._rows.launch(shape, range(len(shape) - form.axes, len(shape)), views)


class Softmax(CudaKernel):
    name = "softmax"

    @staticmethod
    def supports(node: Node) -> bool:
        is_softmax = not node.domain and node.op_type in ("Softmax", "LogSoftmax")
        return is_softmax and dtype_of(node) in SINGLE_OR_HALF

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, is_log = dtype_of(node), node.op_type == "LogSoftmax"
        y = "x(at) - peak - log1p(rest + (peaks - 1))" if is_log else "exp(x(at) - peak) / total"
        # Counting the peaks apart keeps the digits of a logarithm near zero.
        body = f"""
  const auto x = [&](const int* at) {{ return widen({element(1, dtype, "at[1]")}); }};
  f32 peak = -INF, peaks = 0, rest = 0;
  each([&](const int* at) {{
    {check("x(at)", check_for(node.input(0)))}
    peak = greatest(peak, x(at));
  }});
  peak = across(width, peak, Greatest());
  each([&](const int* at) {{
    const f32 d = x(at) - peak;
    if (d == 0) peaks += 1; else rest += exp(d);
  }});
  peaks = across(width, peaks, Plus());
  rest = across(width, rest, Plus());
  const f32 total = peaks + rest;
  {"" if node.output.cleaned else "bad |= !is_finite(total);"}
  each([&](const int* at) {{
    const auto y = {element(0, dtype, "at[0]")} = {narrow(y, dtype)};
    {check("widen(y)", check_for(node.output))}
  }});"""
        self._rows = Rows(resources, 2, body)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, shape = self.node, inputs[0]
        # Before opset 13, the operator covers all the axes from its own on.
        flattens = node.opset < 13
        axis = node.attrs.get("axis", 1 if flattens else -1) % max(len(shape), 1)
        folded = range(len(shape))[axis : None if flattens else axis + 1]
        return self._rows.launch(shape, folded, [_output(node, shape), _input(node, shape)])


# What is made of each element, how those fold, and what is made of the total.
_ANY_TYPE = MappingProxyType({
    "ReduceSum": ("x", "Plus", "total"), "ReduceProd": ("x", "Times", "total"),
    "ReduceL1": ("x < 0 ? -x : x", "Plus", "total"), "ReduceSumSquare": ("x * x", "Plus", "total"),
    "ReduceMax": ("x", "Greatest", "total"), "ReduceMin": ("x", "Least", "total"),
})  # fmt: skip
_REDUCTIONS = MappingProxyType({
    **_ANY_TYPE,
    "ReduceMean": ("x", "Plus", "total / (columns ? columns : 1)"),
    "ReduceL2": ("x * x", "Plus", "sqrt(total)"),
    "ReduceLogSum": ("x", "Plus", "log(total)"), "GlobalMaxPool": ("x", "Greatest", "total"),
    "GlobalAveragePool": ("x", "Plus", "total / columns"),
})  # fmt: skip


class Reduce(CudaKernel):
    name = "reduce"

    @staticmethod
    def supports(node: Node) -> bool:
        allowed = C_TYPES if node.op_type in _ANY_TYPE else FLOAT_TYPES
        return not node.domain and node.op_type in _REDUCTIONS and dtype_of(node) in allowed

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, (term, fold, finish) = dtype_of(node), _REDUCTIONS[node.op_type]
        if dtype in FLOAT_TYPES:
            wide, low, high = FLOAT64, -math.inf, math.inf
        else:
            wide = np.dtype(np.uint64) if dtype == BOOL or dtype.kind == "u" else INT64
            low, high = np.iinfo(wide).min, np.iinfo(wide).max
        neutral = {"Plus": 0, "Times": 1, "Greatest": low, "Least": high}[fold]
        # Only an extreme can hide a non-finite element.
        hides = fold in ("Greatest", "Least") and node.input(0).constant is None
        body = f"""
  {C_TYPES[wide]} total = {literal(neutral, wide)};
  each([&](const int* at) {{
    const {C_TYPES[wide]} x = widen({element(1, dtype, "at[1]")});
    {check("x", check_for(node.input(0)) if hides else Check.NONE)}
    total = {fold}()(total, {term});
  }});
  total = across(width, total, {fold}());
  if (first) return;
  const auto y = {element(0, dtype, "base[0]")} = {narrow(finish, dtype)};
  {check("widen(y)", check_for(node.output))}"""
        self._rows = Rows(resources, 2, body)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, shape = self.node, inputs[0]
        output = _output(node, outputs[0])
        if node.op_type.startswith("Global"):
            return self._rows.launch(shape, range(2, len(shape)), [output, _input(node, shape)])
        folded = reduce_axes(node, *operands(node, inputs, known))
        if not keeps_dims(node):
            kept = iter(output.strides)
            output = View(OUTPUT, [0 if a in folded else next(kept) for a in range(len(shape))])
        # The row is walked in the order of the input's memory.
        order = sorted(folded, key=_input(node, shape).strides.__getitem__)
        return self._rows.launch(shape, order, [output, _input(node, shape)])
