"""InstanceNormalization and GroupNormalization: sum parts of each group, join them, and apply."""

import math
from collections.abc import Sequence

from gerund.drivers.cuda.emitter import element, literal
from gerund.drivers.cuda.kernel import (
    OUTPUT,
    SINGLE_OR_HALF,
    Command,
    CudaKernel,
    CudaLaunch,
    Known,
    Ref,
    Scratch,
    check_sizes,
)
from gerund.drivers.cuda.kernels.elementwise import Map, View
from gerund.drivers.cuda.kernels.rows import Rows
from gerund.drivers.cuda.resources import CudaResources
from gerund.graph import Node, Value
from gerund.graph.dtypes import FLOAT32, FLOAT64
from gerund.lower.expression import RESULT, Expression, Term, check_for
from gerund.lower.layout import lies_as, lies_channels_last
from gerund.ops.core.operator import dtype_of
from gerund.ops.normalization import epsilon
from gerund.plan.layouts import strides_of
from gerund.plan.tasks import Sizes

# An image has too few groups to fill a GPU, so each is summed in parts of this many pixels.
# With channels last they are short enough for one thread, whose neighbours read beside it.
_PLANAR_PART, _INTERLEAVED_PART = 2048, 128


class GroupNormalization(CudaKernel):
    """Sees the image as [batch, group, channel, pixel]."""

    name = "group normalization"

    @staticmethod
    def supports(node: Node) -> bool:
        return (
            not node.domain
            and node.op_type in ("InstanceNormalization", "GroupNormalization")
            and dtype_of(node) in SINGLE_OR_HALF
            and all(lies_as(v, None) or lies_channels_last(v) for v in (node.input(0), node.output))
        )

    def __init__(self, node: Node, resources: CudaResources) -> None:
        super().__init__(node, resources)
        dtype = dtype_of(node)
        # A part's moments are its count of elements, their sum and the sum of their squares.
        sum_part = f"""
  f64 sum = 0, squares = 0;
  each([&](const int* at) {{
    const f64 x = widen({element(1, dtype, "at[1]")});
    sum += x, squares += x * x;
  }});
  sum = across(width, sum, Plus()), squares = across(width, squares, Plus());
  f64* moments = (f64*)a.p[0] + base[0];
  if (!first) moments[0] = columns, moments[1] = sum, moments[2] = squares;"""
        join = f"""
  f64 count = 0, sum = 0, squares = 0;
  each([&](const int* at) {{
    const f64* moments = (f64*)a.p[2] + at[2];
    count += moments[0], sum += moments[1], squares += moments[2];
  }});
  count = across(width, count, Plus());
  const f64 mean = across(width, sum, Plus()) / count;
  const f64 variance = greatest(across(width, squares, Plus()) / count - mean * mean, 0.0);
  if (first) return;
  ((f32*)a.p[0])[base[0]] = mean;
  ((f32*)a.p[1])[base[1]] = 1 / sqrt(variance + {literal(epsilon(node), FLOAT64)});"""
        self._sum_part, self._join = Rows(resources, 2, sum_part), Rows(resources, 3, join)
        stored = Expression((Term(RESULT, dtype),), check_for(node.output))
        sources = [dtype, FLOAT32, FLOAT32, dtype, dtype]
        self._apply = Map(resources, stored, sources, "fmaf(({0} - {1}) * {2}, {3}, {4})")

    def fit(self, inputs: Sequence[Sizes], outputs: Sequence[Sizes], known: Known) -> CudaLaunch:
        node, scratch, (batch, channels, *sides) = self.node, Scratch(), inputs[0]
        groups = node.attrs["num_groups"] if node.op_type == "GroupNormalization" else channels
        shape = batch, groups, channels // groups, math.prod(sides)
        image = View(Ref("input"), _grouped_strides(node.input(0), shape))
        per_part = _PLANAR_PART if image.strides[3] == 1 else _INTERLEAVED_PART
        parts = -(-shape[3] // per_part)
        by_part = batch, parts, groups, 3
        check_sizes(by_part)
        moments = View(
            scratch.take(math.prod(by_part) * FLOAT64.itemsize), strides_of(by_part, None)[:3]
        )
        means, factors = (scratch.take(batch * groups * FLOAT32.itemsize) for _ in range(2))
        joined = [View(ref, (groups, 0, 1)) for ref in (means, factors)]
        # Opset 18 has a scale for each group, and later ones for each channel.
        affine = (0, shape[2], 1, 0) if inputs[1] == (channels,) else (0, 1, 0, 0)
        applied = [
            View(OUTPUT, _grouped_strides(node.output, shape)),
            image,
            *(View(ref, (groups, 1, 0, 0)) for ref in (means, factors)),
            *(View(Ref("input", position), affine) for position in (1, 2)),
        ]
        commands = [
            *self._sum_parts(shape, per_part, image, moments),
            *self._join.launch(by_part[:3], [1], [*joined, moments]).commands,
            self._apply.command(shape, applied),
        ]
        return CudaLaunch(commands, scratch.size)

    def _sum_parts(self, shape: Sizes, per_part: int, image: View, moments: View) -> list[Command]:
        """The whole parts, and then the pixels that are left over."""
        (batch, groups, channels, pixels), commands = shape, list[Command]()
        per_image, per_group, per_channel, per_pixel = image.strides
        strides = per_image, per_part * per_pixel, per_group, per_channel, per_pixel
        folded = sorted((3, 4), key=strides.__getitem__)
        whole, rest = divmod(pixels, per_part)
        for first, count, length in ((0, whole, per_part), (whole, 1, rest)):
            if count and length:
                start = moments.ref.offset + first * moments.strides[1] * FLOAT64.itemsize
                target = View(moments.ref._replace(offset=start), (*moments.strides, 0, 0))
                skipped = first * strides[1] * dtype_of(self.node).itemsize
                views = target, View(Ref("input", 0, skipped), strides)
                sizes = batch, count, groups, channels, length
                commands += self._sum_part.launch(sizes, folded, views).commands
        return commands


def _grouped_strides(value: Value, shape: Sizes) -> list[int]:
    return strides_of(shape, None if lies_as(value, None) else (0, 3, 1, 2))
