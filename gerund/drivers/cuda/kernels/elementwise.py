"""An expression over strided tensors: fused elementwise nodes, epilogues and copies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gerund.drivers.cuda.emitter import C_TYPES, emit_expression, narrow, supports_expression
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    Command,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    walk,
    walk_length,
)
from gerund.drivers.cuda.library import Unfit
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import DType, Node
from gerund.lower.expression import RESULT, Check, Elementwise, Expression, Term
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes


class View(NamedTuple):
    """A tensor, with a stride in elements for each axis of the shape that is walked."""

    ref: Ref
    strides: Sequence[int]


def operand_views(
    node: Node, expression: Expression, inputs: Sequence[Sizes], shape: Sizes
) -> list[View]:
    """The expression's operands, broadcast to `shape`."""
    views = []
    for term in expression.operands:
        own, layout = inputs[term.index], node.input(term.index).layout
        pairs = zip(own[::-1], shape[::-1], strict=False)
        if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise Unfit("an operand is larger than the result that it joins")
        views.append(View(Ref("input", term.index), strides_of(own, layout, len(shape))))
    return views


class Map:
    """A thread takes four neighbours, which it moves together if they are dense and aligned.

    The tensors are the output, the `sources` and the expression's operands. `result` is C for
    the expression's `RESULT`, with {0} for the first source. The output may be a source.
    """

    def __init__(
        self,
        resources: CudaResources,
        expression: Expression,
        sources: Sequence[DType] = (),
        result: str = "{0}",
        *,
        stores: bool = True,
    ) -> None:
        operands = [term.index for term in expression.operands]
        dtypes = [expression.dtype, *sources, *(term.dtype for term in expression.operands)]
        count, output = len(dtypes), C_TYPES[expression.dtype]
        loads = "\n  ".join(
            f"const auto x{t} = load_quad(({C_TYPES[dtypes[t]]}*)a.p[{t}] + at[{t}], step[{t}], n);"
            for t in range(1, count)
        )
        value = emit_expression(
            expression,
            lambda index: f"x{1 + len(sources) + operands.index(index)}.lane[j]",
            result.format(*(f"widen(x{1 + t}.lane[j])" for t in range(len(sources))))
            if sources
            else "",
        )
        stored = narrow(value, expression.dtype)
        if len(expression.terms) == 1 and list(sources) == [expression.dtype]:
            # A copy keeps the bits, even those of a NaN.
            stored = f"((void){value}, x1.lane[j])"
        body = f"""
  if (thread_number() >= a.n[0]) return;
  const int* step = a.n + 2;
  int at[{count + 1}] = {{}};
  locate(step + {count}, thread_number(), at);
  const int n = least(4, a.n[1] - at[{count}]);
  {loads}
  Quad<{output}> y;
#pragma unroll
  for (int j = 0; j < 4; j++) y.lane[j] = {stored};
  {f"store_quad(({output}*)a.p[0] + at[0], step[0], n, y);" if stores else ""}"""
        self._function = Function(resources, body, count, 2 + count + walk_length(count + 1))

    def command(self, shape: Sequence[int], views: Sequence[View]) -> Command:
        (size, *steps), *outer = coalesce(shape, [view.strides for view in views])
        # One more stride counts the position along the innermost axis.
        axes = [(-(-size // 4), *(4 * step for step in steps), 4), *((*axis, 0) for axis in outer)]
        count = math.prod(axis[0] for axis in axes)
        return self._function.spread(count, [v.ref for v in views], (size, *steps, *walk(axes)))


def is_copyable(dtype: DType | None) -> bool:
    return dtype is not None and dtype.itemsize <= 8


def moved_as(dtype: DType, check: Check) -> DType:
    """A copy needs only the size of its elements, unless the guard looks at them."""
    return np.dtype(f"u{dtype.itemsize}") if check is Check.NONE else dtype


def copier(resources: CudaResources, dtype: DType, check: Check = Check.NONE) -> Map:
    """Takes a target and a source."""
    moved = moved_as(dtype, check)
    return Map(resources, Expression((Term(RESULT, moved),), check), [moved])


class ElementwiseKernel(CudaKernel):
    name = "elementwise"

    @staticmethod
    def supports(node: Node) -> bool:
        return isinstance(node.form, Elementwise) and supports_expression(node.form.expression)

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        assert isinstance(node.form, Elementwise)
        self._expression = node.form.expression
        self._map = Map(resources, self._expression)

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        shape = outputs[0]
        output = View(OUTPUT, strides_of(shape, self.node.output.layout))
        operands = operand_views(self.node, self._expression, inputs, shape)
        return CudaLaunch([self._map.command(shape, [output, *operands])])
