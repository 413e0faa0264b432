"""MaxPool and AveragePool over up to three spatial axes, in any layout."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import check, element, narrow
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    CudaKernel,
    CudaLaunch,
    Function,
    Known,
    Ref,
    check_sizes,
    counter,
    walk,
    walk_length,
)
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node
from gerund.lower.expression import check_for
from gerund.ops.core.operator import dtype_of
from gerund.ops.core.windows import pool_window, reach
from gerund.plan.layouts import coalesce, strides_of
from gerund.plan.tasks import Sizes

_PER_AXIS = 6


class Pool(CudaKernel):
    name = "pool"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            not node.domain
            and node.op_type in ("MaxPool", "AveragePool")
            and dtype_of(node) in SINGLE_OR_HALF
            and node.input(0).rank in (3, 4, 5)
            and not any(node.outputs[1:])
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype, rank = dtype_of(node), (node.input(0).rank or 0) - 2
        is_max = node.op_type == "MaxPool"
        counts_padding = not is_max and bool(node.attrs.get("count_include_pad"))
        loops = "".join(
            f"""
  const int* w{axis} = a.n + {1 + _PER_AXIS * axis};
  for (int k = 0; k < w{axis}[TAPS]; k++) {{
  const int p{axis} = at[{2 + axis}] + k * w{axis}[DILATION] - w{axis}[BEGIN];
  if (p{axis} >= w{axis}[PADDED_END]) break;"""
            for axis in range(rank)
        )
        inside = " && ".join(f"p{axis} >= 0 && p{axis} < w{axis}[SIZE]" for axis in range(rank))
        offset = "at[1]" + "".join(f" + p{axis} * w{axis}[STRIDE]" for axis in range(rank))
        result = "total" if is_max else "total / greatest(count, 1)"
        body = f"""
  enum {{ TAPS, DILATION, BEGIN, SIZE, PADDED_END, STRIDE }};
  if (thread_number() >= a.n[0]) return;
  int at[{2 + rank}] = {{}}, count = 0;
  locate(a.n + {1 + _PER_AXIS * rank}, thread_number(), at);
  f32 total = {"-INF" if is_max else "0"};{loops}
  const bool is_inside = {inside};
  count += {"1" if counts_padding else "is_inside"};
  if (is_inside) {{
    const f32 x = widen({element(1, dtype, offset)});
    {check("x", check_for(node.input(0)))}
    total = {"greatest(total, x)" if is_max else "total + x"};
  }}
  {"}" * rank}
  const auto y = {element(0, dtype, "at[0]")} = {narrow(result, dtype)};
  {check("widen(y)", check_for(node.output))}"""
        self._function = Function(resources, body, 2, 1 + _PER_AXIS * rank + walk_length(2 + rank))

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        image, shape = inputs[0], outputs[0]
        window, rank = pool_window(self.node, image), len(image) - 2
        check_sizes(*((extent,) for extent in reach(window, window.output)))
        source = strides_of(image, self.node.input(0).layout)
        ends = [size + end for size, end in zip(image[2:], window.end, strict=True)]
        facts = zip(
            window.kernel, window.dilations, window.begin, image[2:], ends, source[2:], strict=True
        )
        # Beside the two tensors' offsets, the walk counts where the window starts on each axis.
        starts = [counter(axis, len(shape), step) for axis, step in enumerate(window.strides, 2)]
        target = strides_of(shape, self.node.output.layout)
        axes = coalesce(shape, [target, source[:2] + [0] * rank, *starts])
        integers = [*(number for axis in facts for number in axis), *walk(axes)]
        refs = OUTPUT, Ref("input")
        return CudaLaunch([self._function.spread(math.prod(shape), refs, integers)])
